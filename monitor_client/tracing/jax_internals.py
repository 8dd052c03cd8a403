"""All that we rely on in JAX's private or unstable names, so a new release is met in one file.

JAX promises nothing about the parameters of its primitives, the order of their operands, what a
lowering rule is told, or the names of the functions on its stack. Other modules ask here, and read
none of them. ``test_jax_internals.py`` says which one a release has moved.
"""

import inspect
import itertools
import math
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from types import FrameType
from typing import Any, NamedTuple, TypeAlias, TypeGuard

import jax
import numpy as np
from jax import lax
from jax.experimental import io_callback
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive, Var, jaxpr_as_fun, primitives
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters import ad, batching, mlir, partial_eval

Code: TypeAlias = Jaxpr | ClosedJaxpr
"""After 0.10, JAX has one class for both."""
Params: TypeAlias = dict[str, Any]
Values: TypeAlias = list[Any]

# It has no public name in JAX 0.8.
_CHECKPOINT = jax.make_jaxpr(jax.checkpoint(lambda: None))().eqns[0].primitive

_JIT_DEFAULTS = jax.make_jaxpr(jax.jit(lambda x: -x))(0).eqns[0].params

CUSTOM_DERIVATIVES = (primitives.custom_jvp_call_p, primitives.custom_vjp_call_p)

CALLS = (primitives.jit_p, primitives.closed_call_p, _CHECKPOINT, *CUSTOM_DERIVATIVES)
"""Once nothing more will be differentiated, each of these just runs its one jaxpr."""

# The effect of debug.callback is the one that JAX allows in control flow, remat and custom
# derivatives, and never removes as dead code. It has no public name.
CALLBACK_EFFECTS = jax.make_jaxpr(lambda: jax.debug.callback(lambda: None))().effects

PLACING = {"sharding_constraint", "device_put", "reshard", "mesh_cast", "pvary", "pbroadcast"}
PLACING |= {"psum", "psum2", "psum_invariant", "pmax", "pmin"}
"""The names of the primitives that, on one device, give back their operands."""
ACROSS_DEVICES = {"shard_map", "xla_pmap", "axis_index", "all_gather", "all_to_all", "ppermute"}
"""The names of those that cannot run on one device alone."""


# Jaxprs


def is_open(code: Code) -> TypeGuard[Jaxpr]:
    """False if it only wraps another jaxpr, with the values of its constants."""
    return isinstance(code, Jaxpr)


def opened(code: Code) -> Any:
    """``code`` without the values of its constants."""
    return getattr(code, "jaxpr", code)


def inputs(code: Code) -> list[Var]:
    """The variables of its constants, and then those of its arguments."""
    return [*opened(code).constvars, *opened(code).invars]


def argument_types(code: Code) -> Values:
    return [var.aval for var in opened(code).invars]


def function_name(code: Code) -> str:
    """That of the function which it was traced from."""
    return str(opened(code).debug_info.func_name)


def constants(code: Code) -> Values:
    return list(getattr(code, "consts", []))


def with_opened(code: Any, rewrite: Callable[[Jaxpr], Jaxpr]) -> Any:
    """``code``, which is not open, around a rewritten jaxpr, or itself if that has not changed."""
    changed = rewrite(code.jaxpr)
    return code if changed is code.jaxpr else code.replace(jaxpr=changed)


def with_equations(code: Code, rewrite: Callable[[JaxprEqn], JaxprEqn]) -> Any:
    """``code`` with each of its own equations rewritten."""
    if is_open(code):
        return code.replace(eqns=list(map(rewrite, code.eqns)))
    return with_opened(code, lambda jaxpr: with_equations(jaxpr, rewrite))


def with_inner_code(params: Params, rewrite: Callable[[Code], Code]) -> Params:
    """``params`` with each jaxpr rewritten, or themselves if none has changed."""

    def rewritten(value: Any) -> Any:
        if type(value) is not tuple:
            return rewrite(value) if isinstance(value, Code) else value
        items = tuple(map(rewritten, value))
        return value if all(a is b for a, b in zip(items, value, strict=True)) else items

    changed = {key: rewritten(value) for key, value in params.items()}
    return params if all(changed[key] is params[key] for key in params) else changed


def inner_jaxprs(params: Params) -> Iterator[Jaxpr]:
    """Every jaxpr among a primitive's parameters, whatever it is for."""
    for value in params.values():
        items = value if isinstance(value, tuple) else (value,)
        yield from (opened(item) for item in items if isinstance(item, Code))


# Equations


def bind(primitive: Primitive, operands: Sequence[Any], params: Params) -> Values:
    given: Any = primitive.get_bind_params(params)
    functions, keywords = given if isinstance(given, tuple) else ((), given)  # a pair before 0.10
    outputs = primitive.bind(*functions, *operands, **keywords)
    return list(outputs) if primitive.multiple_results else [outputs]


@contextmanager
def context_of(eqn: JaxprEqn) -> Iterator[None]:
    """What is bound in here has the settings, the scope and the source line of ``eqn``."""
    scope = source_info_util.current_name_stack() + eqn.source_info.name_stack
    line = source_info_util.user_context(eqn.source_info.traceback, name_stack=scope)
    with line, eqn.ctx.manager:
        yield


def source_line(eqn: JaxprEqn) -> str:
    """The user's file, line and function. It is empty for code inside JAX."""
    return source_info_util.summarize(eqn.source_info)


_TRACING = "trace_to_jaxpr"
"""How the function begins in which JAX traces a jitted one. From 0.10 on, stacks end before it."""


def frames(eqn: JaxprEqn) -> Iterator[tuple[str, int, int]]:
    """The file, line and instruction of each call that made it, out to the nearest ``jit``."""
    if calls := eqn.source_info.traceback:
        for code, at in zip(*calls.raw_frames(), strict=True):
            if code.co_name.startswith(_TRACING):
                return
            yield code.co_filename, calls.code_addr2line(code, at), at


def is_backward(eqns: Sequence[JaxprEqn]) -> bool:
    """What ``checkpoint`` computes again is still of the forward pass."""
    return "transpose(" in _scope(eqns).rpartition("rematted_computation")[2]


def is_transposed(eqn: JaxprEqn) -> bool:
    """Whether it, and so all inside it, is of the backward pass or computed again for that."""
    return "transpose(" in _scope([eqn])


def is_differentiated(eqns: Sequence[JaxprEqn]) -> bool:
    return "jvp(" in _scope(eqns)


def _scope(eqns: Sequence[JaxprEqn]) -> str:
    return "/".join(str(eqn.source_info.name_stack) for eqn in eqns)


def axis_read_by(eqn: JaxprEqn) -> Any:
    """The name of its axis if it is an ``axis_index``, or else None."""
    return eqn.params["axis_name"] if eqn.primitive is lax.axis_index_p else None


def is_collective(eqn: JaxprEqn) -> bool:
    """Whether the devices of a ``shard_map`` meet in it."""
    named = "axis_name" in eqn.params or any(type(a) is str for a in eqn.params.get("axes") or ())
    return named and eqn.primitive.name not in ("axis_index", "pvary")


def bodies(eqn: JaxprEqn) -> Sequence[Code]:
    """The jaxprs that ``eqn`` just runs, with its last operands as their arguments."""
    if eqn.primitive is primitives.cond_p:
        return branches(eqn.params)
    if eqn.primitive is primitives.linear_solve_p:
        return [eqn.params["jaxprs"].solve]
    if eqn.primitive in CALLS or is_shard_map(eqn):
        return [eqn.params[_body_key(eqn)]]
    return []


def bind_with_body(eqn: JaxprEqn, index: int, body: Any, operands: Values) -> Values:
    """``eqn`` with ``body`` in place of one of its ``bodies``. It is not for ``shard_map``."""
    params = eqn.params
    if eqn.primitive is _CHECKPOINT:  # it takes a jaxpr without constants
        kept = {"prevent_cse": bool(params["prevent_cse"]), "policy": params["policy"]}
        return list(jax.checkpoint(jaxpr_as_fun(body), **kept)(*operands))
    if eqn.primitive is primitives.cond_p:
        old = branches(params)
        changed = {"branches": (*old[:index], body, *old[index + 1 :])}
    elif eqn.primitive is primitives.linear_solve_p:
        changed = {"jaxprs": params["jaxprs"]._replace(solve=body)}
    else:
        changed = {_body_key(eqn): body}
    return bind(eqn.primitive, operands, params | changed)


def branches(params: Params) -> Sequence[Code]:
    """Those of a ``cond``."""
    return params["branches"]  # type: ignore[no-any-return]


def with_branches(params: Params, new: Sequence[Code]) -> Params:
    return params | {"branches": tuple(new)}


def with_first_argument(
    primitive: Primitive, operands: Values, params: Params, first: Any, widen: Callable[[Code], Any]
) -> tuple[Values, Params]:
    """The operands and parameters that hand ``first`` to each inner jaxpr, as ``widen`` changes it.

    It is for ``cond``, ``while``, linear solves and plain calls, and leaves any other as it is.
    """
    if primitive is primitives.cond_p:
        return [operands[0], first, *operands[1:]], with_inner_code(params, widen)
    if primitive is primitives.while_p:
        for_test, for_body, carry = while_operands(operands, params)
        form = WhileForm(*map(widen, WhileForm.of(params)))
        given = [first, *for_test, first, *for_body, *carry]
        return given, form.params(len(for_test) + 1, len(for_body) + 1)
    if primitive is primitives.linear_solve_p:
        codes, lengths = params["jaxprs"], params["const_lengths"]
        *groups, right_side = _split(operands, *lengths)
        groups = [[first, *own] if code else own for code, own in zip(codes, groups, strict=True)]
        return [*itertools.chain(*groups), *right_side], params | {
            "jaxprs": type(codes)(*(code and widen(code) for code in codes)),
            "const_lengths": type(lengths)(*map(len, groups)),
        }
    if primitive is _CHECKPOINT:  # it takes a jaxpr without constants
        body, apart = widen(params["jaxpr"]), params["prevent_cse"]
        given = [*constants(body), first]
        bare = opened(body).replace(constvars=[], invars=inputs(body))
        apart = (False,) * len(given) + apart if isinstance(apart, tuple) else apart
        return [*given, *operands], params | {"jaxpr": bare, "prevent_cse": apart}
    if primitive in CALLS:
        listed = {"in_shardings", "in_layouts", "donated_invars"} & params.keys()
        longer = {key: (*_JIT_DEFAULTS[key], *params[key]) for key in listed}
        return [first, *operands], with_inner_code(params, widen) | longer
    return operands, params


def is_recomputation(eqn: JaxprEqn) -> bool:
    """Whether it is the backward pass of a ``checkpoint``, which saves memory only as a whole."""
    return eqn.primitive is _CHECKPOINT and bool(eqn.params["differentiated"])


def jit_params(code: Code) -> Params:
    """Those of a ``jit`` around ``code``."""
    (call,) = jax.make_jaxpr(jax.jit(jaxpr_as_fun(code)))(*argument_types(code)).eqns
    return dict(call.params)


def jit_shardings(eqn: JaxprEqn) -> tuple[Values, Values]:
    """Those that a ``jit`` was given for its operands and its outputs, and None for the rest."""
    given = lambda each: each if isinstance(each, jax.sharding.Sharding) else None
    return list(map(given, eqn.params["in_shardings"])), list(
        map(given, eqn.params["out_shardings"])
    )


def is_where(eqn: JaxprEqn) -> bool:
    """Whether it is a ``select``, or the ``jit`` around one that ``jnp.where`` makes."""
    return eqn.primitive is primitives.select_n_p or eqn.params.get("name") == "_where"


def static_operands(eqn: JaxprEqn) -> Values:
    """What the user wrote as an operand, and JAX keeps as a parameter: the 2 of ``x**2``."""
    return [eqn.params["y"]] if eqn.primitive is primitives.integer_pow_p else []


def permutation(eqn: JaxprEqn) -> tuple[int, ...]:
    """That of a ``transpose``."""
    return tuple(eqn.params["permutation"])


def first_taken(eqn: JaxprEqn, operands: Sequence[Any]) -> Any:
    """Where a ``slice`` or a ``dynamic_slice`` begins along the first axis."""
    return eqn.params["start_indices"][0] if eqn.primitive is lax.slice_p else operands[1]


def _dot_axes(eqn: JaxprEqn) -> Any:
    """The contracted axes of both operands, and their batch axes. None for other primitives."""
    ragged = eqn.params.get("ragged_dot_dimension_numbers")
    if eqn.primitive is lax.dot_general_p:
        return eqn.params["dimension_numbers"]
    return ragged and ragged.dot_dimension_numbers


def has_batch_axes(eqn: JaxprEqn) -> bool:
    return bool((axes := _dot_axes(eqn)) and axes[1][0])


def feature_axes(eqn: JaxprEqn, side: int) -> Sequence[int]:
    """The output's axes that come from the operand ``side`` of a product or a gather."""
    if eqn.primitive is lax.gather_p:
        return tuple(eqn.params["dimension_numbers"].offset_dims)
    if eqn.primitive is lax.conv_general_dilated_p:
        return [eqn.params["dimension_numbers"].out_spec[side]]
    (contracted, _), (batch, _) = _dot_axes(eqn)
    left_end = eqn.invars[0].aval.ndim - len(contracted)  # type: ignore[attr-defined]
    return range(left_end, eqn.outvars[0].aval.ndim) if side else range(len(batch), left_end)  # type: ignore[attr-defined]


def is_opaque(eqn: JaxprEqn) -> bool:
    """Whether it runs a kernel or a solver that no jaxpr of ours could show."""
    return eqn.primitive.name in ("ffi_call", "pure_callback") or any(inner_jaxprs(eqn.params))


def cannot_run_twice(eqn: JaxprEqn) -> bool:
    """Whether a result of it comes from the host or from a mutable reference."""
    is_plain = all(isinstance(var.aval, jax.core.ShapedArray) for var in eqn.invars)
    acts = eqn.primitive.name == "io_callback" or not is_plain
    return bool(eqn.effects and eqn.outvars) and acts


def without_sharding(params: Params) -> Params:
    return params | {key: None for key in ("sharding", "out_sharding") if key in params}


def is_shard_map(eqn: JaxprEqn) -> bool:
    return _is_shard_map(eqn.primitive)


def _is_shard_map(primitive: Primitive) -> bool:
    return primitive.name == "shard_map"  # it has no public name


def shard_map_like(eqn: JaxprEqn, body: Callable[..., Values], operands: Values) -> Values:
    """The ``shard_map`` of ``eqn``, around another function."""
    return shard_map_with_extras(eqn, lambda *operands: (list(body(*operands)), ()), operands)[0]


def shard_map_with_extras(
    eqn: JaxprEqn, body: Callable[..., tuple[Values, Any]], operands: Values
) -> tuple[Values, Any]:
    """The same, for a function that also returns a pytree. Its leaves are joined over devices."""
    kept = {key: eqn.params[key] for key in ("mesh", "in_specs", "check_vma")}
    key = "manual_axes" if "manual_axes" in eqn.params else "newly_manual_axes"  # renamed in 0.9
    axes = eqn.params[key]
    joined = jax.sharding.PartitionSpec(tuple(a for a in kept["mesh"].axis_names if a in axes))
    specs: Any = list(eqn.params["out_specs"]), joined
    outputs, extras = jax.shard_map(body, axis_names=axes, out_specs=specs, **kept)(*operands)
    return outputs, extras


def devices_of(eqn: JaxprEqn) -> int:
    """Over how many a ``shard_map`` runs its body. It is 1 for any other equation."""
    return int(eqn.params["mesh"].size) if is_shard_map(eqn) else 1


def varying(x: Any, axes: Iterable[Any] | None = None) -> Any:
    """``x``, typed as different on each device along ``axes``, by default all manual ones."""
    axes = jax.sharding.get_abstract_mesh().manual_axes if axes is None else axes
    if not (new := tuple(axis for axis in axes if axis not in _varies_over(jax.typeof(x)))):
        return x
    if hasattr(lax, "pcast"):
        return lax.pcast(x, new, to="varying")
    return lax.pvary(x, new)  # type: ignore[attr-defined]


def zeros_of(var: Any) -> Any:
    return varying(lax.full(var.aval.shape, 0, var.aval.dtype), _varies_over(var.aval))


def _varies_over(aval: Any) -> Any:
    return aval.mat.varying if hasattr(aval, "mat") else aval.vma  # vma before 0.10


def _body_key(eqn: JaxprEqn) -> str:
    return "jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"


# Loops


class ScanForm(NamedTuple):
    """All of a ``scan`` but its operands."""

    body: Any
    length: int
    reverse: bool
    unroll: int
    """The steps in each trip round the compiled loop, or 0 if it is unrolled whole."""

    @classmethod
    def of(cls, params: Params) -> "ScanForm":
        return cls(params["jaxpr"], params["length"], params["reverse"], params["unroll"])

    @property
    def trips(self) -> int:
        return self.length // self.unroll if self.unroll else 0

    @property
    def left_over(self) -> int:
        """The steps that follow the last trip."""
        return self.length - self.trips * self.unroll


class WhileForm(NamedTuple):
    """All of a ``while`` but its operands."""

    test: Any
    body: Any

    @classmethod
    def of(cls, params: Params) -> "WhileForm":
        return cls(params["cond_jaxpr"], params["body_jaxpr"])

    @property
    def has_lanes(self) -> bool:
        """Whether a ``vmap`` has mapped its test."""
        return bool(self.test.out_avals[0].shape)

    def params(self, for_test: int, for_body: int) -> Params:
        """It is given how many constants each has."""
        codes = {"cond_jaxpr": self.test, "body_jaxpr": self.body}
        return codes | {"cond_nconsts": for_test, "body_nconsts": for_body}


def scan_operands(operands: Sequence[Any], params: Params) -> list[Values]:
    """The constants, the carry and the xs."""
    if "num_consts" in params:  # up to 0.10
        return _split(operands, params["num_consts"], params["num_carry"])
    consts, carries, _ = params["ft_in"].unpack()
    return _split(operands, len(list(consts)), len(list(carries)))


def while_operands(operands: Sequence[Any], params: Params) -> list[Values]:
    """The constants of the test, those of the body, and the carry."""
    return _split(operands, params["cond_nconsts"], params["body_nconsts"])


def empty_stack(aval: Any, length: int) -> Any:
    """Room for one of a scan's ys, which under ``shard_map`` varies over the same devices."""
    return varying(lax.empty((length, *aval.shape), aval.dtype), _varies_over(aval))


def _split(values: Sequence[Any], *sizes: int) -> list[Values]:
    bounds = [0, *itertools.accumulate(sizes), len(values)]
    return [list(values[start:stop]) for start, stop in itertools.pairwise(bounds)]


# Rules


def batch(primitive: Primitive, axis: Any, operands: Values, dims: Any, params: Params) -> Any:
    """Applies the ``vmap`` rule for one of JAX's loops, or for a ``jit``."""
    return batching.fancy_primitive_batchers[primitive](axis, operands, dims, **params)


def wrap_batching(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """``rule`` takes the place of JAX's ``vmap`` rule, and is given that as its first argument."""
    rules = batching.fancy_primitive_batchers
    rules[primitive] = partial(rule, rules[primitive])


def in_every_lane(axis: Any, value: Any) -> Any:
    return batching.broadcast(value, axis.size, 0, axis.explicit_mesh_axis)


def jvp(primitive: Primitive, primals: Any, tangents: Any, params: Params) -> Any:
    """Applies JAX's own derivative rule for a loop."""
    return ad.primitive_jvps[primitive](primals, tangents, **params)


DeadCodeRule: TypeAlias = Callable[..., tuple[list[bool], JaxprEqn | None]]
"""It says which operands are needed, and what stays. Its last argument is the equation."""

_ONE_PASS = ("_dce_jaxpr", "dce_jaxpr", "dce_jaxpr_consts")
_LAST_PASS = "prune_unused_inputs"


def wrap_dead_code_rule(primitive: Primitive, rule: DeadCodeRule) -> None:
    """``rule`` takes the place of JAX's, and is given that as its first argument."""
    keep = lambda *given: ([True] * len(given[-1].invars), given[-1])
    partial_eval.dce_rules[primitive] = partial(rule, partial_eval.dce_rules.get(primitive, keep))


def with_dead_code_rules(candidates: Sequence[Primitive]) -> list[Primitive]:
    return [each for each in partial_eval.dce_rules if each in candidates or _is_shard_map(each)]


def is_last_pass() -> bool:
    """For a dead-code rule: whether its equation is at the top of a program about to be lowered."""
    callers = itertools.islice(_callers(), 2, None)  # after this function and the rule
    return next(name for name in callers if name not in _ONE_PASS) == _LAST_PASS


def _callers() -> Iterator[str]:
    return (frame.f_code.co_name for frame in stack(skip=1))


_HOISTING = ("_scan_known_hoisting", "_scan_partial_eval_custom")


def stay_in_loops(primitive: Primitive) -> None:
    """Keeps it in the body of a ``scan`` that is differentiated, even if its operands never change.

    JAX moves such code out of the loop, effects included. It finds it by a partial evaluation, and
    only the stack tells that from the one which splits off the backward pass. One level further
    in it must not object: a ``cond`` would drop it, and a ``jit`` would remember that elsewhere.
    """

    def rule(trace: Any, *operands: Any, **params: Any) -> Any:
        levels = (name for name in _callers() if name.startswith("process_") or name in _HOISTING)
        if next(itertools.islice(levels, 1, None), None) in _HOISTING:
            operands = tuple(trace.instantiate_const(trace.to_jaxpr_tracer(x)) for x in operands)
        return trace.default_process_primitive(primitive, operands, params)

    partial_eval.custom_partial_eval_rules[primitive] = rule


# Lowering


class Placement(NamedTuple):
    """The devices that a lowering rule compiles for."""

    platforms: tuple[str, ...]
    devices: int
    mesh: Any = None
    """It is None outside ``pmap`` and ``shard_map``."""
    manual_axes: frozenset[Any] = frozenset()

    @classmethod
    def of(cls, lowering_context: Any) -> "Placement":
        module = lowering_context.module_context
        platforms, context = tuple(module.platforms), module.axis_context
        if isinstance(context, mlir.SPMDAxisContext):
            # Before JAX 0.10.2, the context leaves out the axes of an outer shard_map.
            manual = context.manual_axes.union(jax.sharding.get_abstract_mesh().manual_axes)
            return cls(platforms, context.mesh.size, context.mesh, manual)
        return cls(platforms, context.num_devices)


def scope_being_lowered(lowering_context: Any) -> str:
    return str(lowering_context.name_stack)


def lower_in_turn(
    ctx: Any, name: str, program: Callable[..., list[Any]], operands: Sequence[Any]
) -> None:
    """Lowers a callback so that it runs after the last one of ``name`` in the same block of code.

    XLA orders operations only by their data. So ``program`` gets a list with the zero that the
    earlier callback answered, and returns the same for the next.
    """
    zeros = ctx.module_context.cached_primitive_lowerings  # it lasts as long as this lowering
    key = lower_in_turn, name, ir.InsertionPoint.current.block
    zero, aval = zeros.get(key) or mlir.ir_constant(np.int32(0)), jax.core.ShapedArray((), np.int32)
    own = ctx.replace(avals_in=[aval, *ctx.avals_in], avals_out=[aval])
    lower = mlir.lower_fun(lambda zero, *rest: program([zero], *rest), multiple_results=True)
    (zeros[key],) = lower(own, zero, *operands)


def program_being_lowered() -> Jaxpr | None:
    """A lowering rule is told only of its own equation."""
    code = inspect.unwrap(mlir.lower_jaxpr_to_module).__code__
    for frame in stack():
        if frame.f_code is code:
            return opened(frame.f_locals["jaxpr"])  # type: ignore[no-any-return]
    return None


_FUSED_ELEMENTS = 4_096  # XLA leaves smaller reductions alone
_BODY = "jax_monitor_body"


def protect_result(lowering_context: Any) -> None:
    """Works round a fault of XLA on CPU, for a program whose only result is one large array.

    XLA fuses an operation into a reduction that is its only user, and deletes it, even if it is the
    program's result. It then fails with "is live and cannot be removed". That cannot happen until a
    callback keeps such a reduction alive, as when a step returns ``y`` and records ``y.sum()``.

    So the result gets a second user, in a branch that is never taken. Whatever stood between it and
    the program's end would cost a copy. JAX has yet to say what the result is when one of our calls
    is lowered. So the program's body moves into a function of its own, where JAX goes on writing
    it, and the branch follows the call of that.
    """
    module = lowering_context.module_context
    main, symbols = module.module.body.operations[0], module.symbol_table
    if _BODY in symbols or len(main.type.results) != 1:
        return
    result = main.type.results[0]
    if not isinstance(result, ir.RankedTensorType) or math.prod(result.shape) < _FUSED_ELEMENTS:
        return
    at_the_end = ir.InsertionPoint(main.parent.regions[0].blocks[0])
    body = func.FuncOp(_BODY, main.type, ip=at_the_end)
    body.attributes["sym_visibility"] = ir.StringAttr.get("private")
    symbols.insert(body)
    main.entry_block.append_to(body.body)
    with ir.InsertionPoint(main.add_entry_block()):
        value = func.CallOp([result], _BODY, list(main.arguments)).result
        _pretend_to_use(lowering_context, value)
        func.ReturnOp([value])


def _pretend_to_use(lowering_context: Any, value: Any) -> None:
    (first,) = stablehlo.OptimizationBarrierOp([mlir.ir_constant(np.int32(0))]).results
    taken, untaken = stablehlo.CaseOp([], first, 2).regions
    with ir.InsertionPoint(taken.blocks.append()):
        stablehlo.return_([])
    with ir.InsertionPoint(untaken.blocks.append()):
        ones = [1] * value.type.rank
        element = stablehlo.slice(value, [0] * len(ones), ones, ones)
        element = stablehlo.convert(ir.RankedTensorType.get(ones, ir.F32Type.get()), element)
        keep_alive = lambda element: io_callback(lambda _: None, None, element)
        _lower_in_main(lowering_context, keep_alive, element)
        stablehlo.return_([])


def _lower_in_main(lowering_context: Any, fn: Callable[[Any], object], floats: Any) -> None:
    """Lowers ``fn`` of a float32 value as the main function would, outside any ``shard_map``."""
    everywhere = mlir.ShardingContext(Placement.of(lowering_context).devices)
    module = lowering_context.module_context.replace(axis_context=everywhere)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        aval = jax.core.ShapedArray(tuple(floats.type.shape), np.dtype(np.float32))
        context = lowering_context.replace(
            module_context=module, avals_in=[aval], avals_out=[], tokens_out=None
        )
        mlir.lower_fun(lambda floats: fn(floats) or [])(context, floats)


# Jitted functions

JITTED = type(jax.jit(lambda: None))


def plain_jit_options(eqn: JaxprEqn) -> Params:
    """Those of a ``jit`` that concern no argument. Raises ValueError if it must be outermost."""
    shardings = itertools.chain(*jit_shardings(eqn))
    if any(each is not None for each in (*eqn.params["in_layouts"], *eqn.params["out_layouts"])):
        raise ValueError("it sets layouts.")
    if any(each and each.memory_kind == "pinned_host" for each in shardings):
        raise ValueError("it keeps arrays in the host's memory.")
    return {"keep_unused": eqn.params["keep_unused"]}


def is_export(lower_keywords: Params) -> bool:
    """Whether it is ``jax.export`` that calls ``Traced.lower`` with these."""
    return "_private_parameters" in lower_keywords


# Traces

_LOOP_FUNCTIONS = {inspect.unwrap(each).__code__ for each in (lax.scan, lax.while_loop)}


def stack(skip: int = 0) -> Iterator[FrameType]:
    """The frames from the caller's outwards."""
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1 + skip)))


def is_in_loop() -> bool:
    """Whether the caller is being traced for the body of a ``scan`` or a ``while_loop``."""
    return any(frame.f_code in _LOOP_FUNCTIONS for frame in stack())


_trace_state = getattr(jax.extend.core, "get_opaque_trace_state", None) or getattr(
    jax.core, "get_opaque_trace_state", None
)  # it has moved
with jax.core.eval_context():
    _NO_TRACE = _trace_state()  # type: ignore[misc]


def is_tracing() -> bool:
    """Whether the caller is under ``jit`` or another transformation."""
    return not _trace_state() == _NO_TRACE  # type: ignore[misc]  # noqa: SIM201 - it is quicker


# Arrays


def _is_array_type(kind: Any) -> bool:
    """Whether it is the type of JAX's plain arrays, and not that of keys or tracers."""
    plain = hasattr(kind, "is_ready") and hasattr(kind, "weak_type")
    return plain and not issubclass(kind, jax.core.Tracer)


is_device_array_type: Callable[[Any], bool] = cache(_is_array_type)
