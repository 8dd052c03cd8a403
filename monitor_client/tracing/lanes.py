"""Under ``vmap``, only the lanes that run may record.

JAX runs every branch of a ``cond`` whose index is mapped, and runs all lanes of a ``while`` until
the last has finished. It discards their results, but not their effects. So JAX's ``vmap`` rules for
those two are wrapped here. If the choice is mapped, and the code holds a primitive of ours, that
code is first *guarded*: it gets one more argument, ``running``, which is handed down to each such
primitive. Any other code reaches JAX's rule as it is.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias, TypeVar
from weakref import WeakKeyDictionary

import jax
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn, Primitive, Var, jaxpr_as_fun, primitives
from jax.interpreters import ad

from monitor_client.tracing import jax_internals, staging, walker
from monitor_client.tracing.emit import emit_p
from monitor_client.tracing.jax_internals import Code, Params, Values, WhileForm
from monitor_client.tracing.walker import Loop, Walker, marked_p

Guard: TypeAlias = Callable[[Any, Values, Params], tuple[Values, Params]]
"""Changes the operands and parameters of a primitive, so that it acts only if ``running``."""

guards: dict[Primitive, Guard] = {}

_Function = TypeVar("_Function", bound=Callable[..., Any])
_RECORDING_RULE = "jax_monitor_recording_rule"

# JAX finds compiled code by the identity of a jaxpr, so guarding one must always give the same.
_guarded_code: WeakKeyDictionary[Any, dict[Any, Any]] = WeakKeyDictionary()
_recording_code: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


def by_flag(place: int) -> Guard:
    """For a primitive that acts only on the lanes where its operand at ``place`` is true."""

    def guard(running: Any, operands: Values, params: Params) -> tuple[Values, Params]:
        return [*operands[:place], running & operands[place], *operands[place + 1 :]], params

    return guard


def with_recording_rule(fn: _Function) -> _Function:
    """For a function whose derivative rule will record, which its own jaxpr cannot show."""
    fn.__name__ = fn.__qualname__ = _RECORDING_RULE
    return fn


def only_if(running: Any, thunk: Callable[[], Any]) -> Any:
    """``thunk()``, which records only if ``running``."""
    code, rebuild = staging.trace(thunk)
    return rebuild(_Guarder(running).outputs(code))


def _records(code: Code) -> bool:
    if code not in _recording_code:
        _recording_code[code] = any(map(_may_record, jax_internals.opened(code).eqns))
    return _recording_code[code]


def _may_record(eqn: JaxprEqn) -> bool:
    if eqn.primitive in guards:
        return True
    custom = eqn.primitive in jax_internals.CUSTOM_DERIVATIVES
    if custom and jax_internals.function_name(jax_internals.bodies(eqn)[0]) == _RECORDING_RULE:
        return True
    return any(map(_records, jax_internals.inner_jaxprs(walker.unmarked(eqn)[1])))


def _guarded(flag: Any, code: Code) -> Any:
    """``code`` with ``running``, whose type is ``flag``, as its first argument."""
    known = _guarded_code.setdefault(code, {})
    if flag not in known:
        run = lambda running, *arguments: _Guarder(running).outputs(code, *arguments)
        known[flag] = jax.make_jaxpr(run)(flag, *jax_internals.argument_types(code))
    return known[flag]


class _Guarder(Walker[None]):
    """It inlines nothing, since the code may yet be differentiated, or be run call by call."""

    def __init__(self, running: Any) -> None:
        self._running = running
        self._guarded = partial(_guarded, jax.typeof(running))

    def outputs(self, code: Code, *arguments: Any) -> Values:
        return self.run(code, None, *arguments)[0]

    def equation(
        self, eqn: JaxprEqn, operands: Values, state: None, ranges: frozenset[Var]
    ) -> tuple[Values, None]:
        if not _may_record(eqn):
            return self.operation(eqn, operands, state)
        if eqn.primitive is not marked_p:
            return self._bind(eqn, operands, ranges), state
        code, rebuild = staging.trace(lambda: self._bind(eqn, operands, ranges))
        marked = jax_internals.with_equations(
            code, partial(walker.marked, ranges=walker.ranges_in(code))
        )
        return rebuild(jaxpr_as_fun(marked)()), state

    def _bind(self, eqn: JaxprEqn, operands: Values, ranges: frozenset[Var]) -> Values:
        (primitive, params), running = walker.unmarked(eqn), self._running
        if primitive in guards:
            return jax_internals.bind(primitive, *guards[primitive](running, operands, params))
        if (loop := Loop.of(eqn, ranges)) and loop.is_scan:
            return self.scan(loop, operands, None)[0]
        if primitive is primitives.custom_jvp_call_p:
            return _with_custom_jvp(eqn)(running, *operands)
        if primitive is primitives.custom_vjp_call_p:
            return _with_custom_vjp(eqn)(running, *operands)
        if jax_internals.is_shard_map(eqn):
            body = partial(self.outputs, jax_internals.bodies(eqn)[0])
            return jax_internals.shard_map_like(eqn, body, operands)
        given = jax_internals.with_first_argument(
            primitive, operands, params, running, self._guarded
        )
        return jax_internals.bind(primitive, *given)


# A custom derivative's rule is traced later, when a closure's ``running`` would have leaked. So
# each gets a new one around it, which takes ``running`` as an argument.


def _guarded_call(eqn: JaxprEqn) -> Callable[..., Values]:
    body = jax_internals.bodies(eqn)[0]
    return with_recording_rule(lambda running, *given: _Guarder(running).outputs(body, *given))


def _of_those_that_move(eqn: JaxprEqn, operands: Values, moving: dict[int, Any]) -> Values:
    given = [moving.get(at, each) for at, each in enumerate(operands)]
    return jax_internals.bind(eqn.primitive, given, eqn.params)


def _with_custom_jvp(eqn: JaxprEqn) -> Callable[..., Values]:
    def rule(primals: Any, tangents: Any) -> Any:
        running, *operands = primals
        along = {at: t for at, t in enumerate(tangents[1:]) if not isinstance(t, SymbolicZero)}
        fn, moving = partial(_of_those_that_move, eqn, operands), {at: operands[at] for at in along}
        return only_if(running, lambda: jax.jvp(fn, (moving,), (along,)))

    call = jax.custom_jvp(_guarded_call(eqn))
    call.defjvp(rule, symbolic_zeros=True)
    return call


def _with_custom_vjp(eqn: JaxprEqn) -> Callable[..., Values]:
    def forward(running: Any, *given: Any) -> Any:
        fn = partial(_of_those_that_move, eqn, [each.value for each in given])
        moving = {at: each.value for at, each in enumerate(given) if each.perturbed}
        outputs, pull_back = only_if(running.value, lambda: jax.vjp(fn, moving))
        return outputs, (running.value, pull_back)

    def backward(kept: Any, cotangents: Any) -> Any:
        running, pull_back = kept
        full = [ad.zeros_like_aval(c.aval) if type(c) is SymbolicZero else c for c in cotangents]
        (moving,) = only_if(running, lambda: pull_back(full))
        return None, *map(moving.get, range(len(eqn.invars)))

    call = jax.custom_vjp(_guarded_call(eqn))
    call.defvjp(forward, backward, symbolic_zeros=True)
    return call


def _guard_row(running: Any, operands: Values, params: Params) -> tuple[Values, Params]:
    (step, chain, keep, *leaves), _ = by_flag(2)(running, operands, params)
    if params["stack"]:  # the row has a place for every lane, and a NaN there would be a finding
        leaves = [lax.select(running, leaf, lax.full_like(leaf, 0)) for leaf in leaves]
    return [step, chain, keep, *leaves], params


def _batch_cond(plain: Any, axis: Any, operands: Values, dims: Sequence[Any], **params: Any) -> Any:
    branches = jax_internals.branches(params)
    if dims[0] is None or not any(map(_records, branches)):
        return plain(axis, operands, dims, **params)

    def branch(number: int, index: Any, *arguments: Any) -> Values:
        return _Guarder(index == np.int32(number)).outputs(branches[number], *arguments)

    index = jax.eval_shape(lambda index: index.sum(dtype=index.dtype), operands[0])  # of one lane
    types = [index, *jax_internals.argument_types(branches[0])]
    guarded = [jax.make_jaxpr(partial(branch, at))(*types) for at in range(len(branches))]
    params = jax_internals.with_branches(params, guarded)
    return plain(axis, [operands[0], *operands], [dims[0], *dims], **params)


def _batch_while(
    plain: Any, axis: Any, operands: Values, dims: Sequence[Any], **params: Any
) -> Any:
    """The result of the test joins the carry, since JAX would run a mapped test twice."""
    form, as_it_is = WhileForm.of(params), partial(plain, axis, operands, dims, **params)
    # A test with lanes of its own has been through here, under an inner vmap.
    if not any(map(_records, form)) or form.has_lanes or not _makes_lanes(as_it_is):
        return as_it_is()
    for_test, for_body, carry = jax_internals.while_operands(operands, params)
    test_dims, body_dims, carry_dims = jax_internals.while_operands(dims, params)
    first_test, loop = _with_test_in_carry(form, len(for_test), len(for_body))

    everywhere = jax_internals.in_every_lane(axis, ~ad.zeros_like_aval(form.test.out_avals[0]))
    given, mapped = [everywhere, *for_test, *carry], [0, *test_dims, *carry_dims]
    (going,), (going_dim,) = jax_internals.batch(primitives.jit_p, axis, given, mapped, first_test)

    given = [*for_test, *for_body, going, *carry]
    mapped = [*test_dims, *body_dims, going_dim, *carry_dims]
    outputs, found = plain(axis, given, mapped, **loop)
    return outputs[1:], found[1:]


def _makes_lanes(batch: Callable[[], Any]) -> bool:
    """Whether the test of a ``while`` turns out to be mapped."""
    made = (eqn for eqn in staging.trace(batch)[0].eqns if eqn.primitive is primitives.while_p)
    return any(WhileForm.of(eqn.params).has_lanes for eqn in made)


def _with_test_in_carry(form: WhileForm, for_test: int, for_body: int) -> tuple[Params, Params]:
    """The parameters of a ``jit`` that makes the first test, and those of the loop."""

    def iterate(for_test: Values, for_body: Values, going: Any, carry: Values) -> Values:
        guarder = _Guarder(going)
        carry = guarder.outputs(form.body, *for_body, *carry)
        return [*guarder.outputs(form.test, *for_test, *carry), *carry]

    known = _guarded_code.setdefault(form.body, {})
    if form.test not in known:
        of_test, of_body = map(jax_internals.argument_types, form)
        flag, carry = form.test.out_avals[0], of_body[for_body:]
        loop = WhileForm(
            jax.make_jaxpr(lambda going, _: going)(flag, carry),
            jax.make_jaxpr(iterate)(of_test[:for_test], of_body[:for_body], flag, carry),
        )
        first_test = jax_internals.jit_params(_guarded(flag, form.test))
        known[form.test] = first_test, loop.params(0, for_test + for_body)
    return known[form.test]  # type: ignore[no-any-return]


guards[emit_p] = _guard_row
jax_internals.wrap_batching(primitives.cond_p, _batch_cond)
jax_internals.wrap_batching(primitives.while_p, _batch_while)
