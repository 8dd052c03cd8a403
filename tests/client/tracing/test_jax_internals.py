"""When JAX moves something that we rely on, the test that fails here names it."""

import inspect
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from monitor_client.tracing import jax_internals as internals
from monitor_client.tracing import jit_options

pytestmark = pytest.mark.unsampled


def only_equation(fn, *arguments):
    (eqn,) = jax.make_jaxpr(fn)(*arguments).eqns
    return eqn


def mesh():
    return jax.make_mesh((4,), ("a",), axis_types=(AxisType.Auto,))


@pytest.mark.parametrize(
    ("file", "name"),
    [
        *(("interpreters/partial_eval", name) for name in internals._ONE_PASS),
        ("interpreters/partial_eval", internals._TRACING),
        ("interpreters/pxla", internals._LAST_PASS),
    ],
)
def test_jax_has_the_functions_that_we_look_for_on_the_stack(file, name):
    assert f"def {name}" in (Path(jax.__file__).parent / "_src" / f"{file}.py").read_text()


def test_jax_hoists_code_out_of_a_scan_in_a_function_that_we_know():
    source = inspect.getsource(inspect.getmodule(inspect.unwrap(lax.scan)))

    assert any(f"def {name}(" in source for name in internals._HOISTING)


def test_the_parameters_of_loops():
    step = lambda c: lambda carry, x: (carry * c, x)
    x = jnp.ones(5)
    scan = only_equation(lambda c, x: lax.scan(step(c), c, x, reverse=True, unroll=2), 1.0, x)
    loop = only_equation(lambda a, b: lax.while_loop(lambda i: i < a, lambda i: i + b, a), 1, 2)

    assert internals.ScanForm.of(scan.params)[1:] == (5, True, 2)
    assert internals.scan_operands("abc", scan.params) == [["a"], ["b"], ["c"]]
    assert not internals.WhileForm.of(loop.params).has_lanes
    assert internals.while_operands("abc", loop.params) == [["a"], ["b"], ["c"]]


@pytest.mark.parametrize(
    "wrap",
    [
        jax.jit,
        jax.checkpoint,
        jax.custom_jvp,
        lambda f: lambda x: lax.cond(True, f, f, x),
        lambda f: jax.shard_map(f, mesh=mesh(), in_specs=P(), out_specs=P()),
    ],
    ids=["jit", "checkpoint", "custom_jvp", "cond", "shard_map"],
)
def test_the_body_of_a_call_is_among_its_parameters(wrap):
    call = wrap(lambda x: lax.sin(x))
    if isinstance(call, jax.custom_jvp):
        call.defjvps(None)
    body = internals.bodies(jax.make_jaxpr(call)(1.0).eqns[-1])[0]

    assert [eqn.primitive.name for eqn in body.eqns] == ["sin"]


def test_an_equation_knows_its_line_and_its_pass():
    sine, line = lambda x: lax.sin(x), inspect.currentframe().f_lineno
    forward, *_, backward = jax.make_jaxpr(jax.grad(sine))(1.0).eqns

    assert (__file__, line) in [frame[:2] for frame in internals.frames(forward)]
    assert internals.is_differentiated([forward]), "the name stack has no jvp("
    assert [internals.is_backward([each]) for each in (forward, backward)] == [False, True]


def test_a_trace_shows_a_jitted_function_s_options():
    split, x = NamedSharding(mesh(), P("a")), jnp.ones(4)
    given = {"static_argnums": (0, 2), "donate_argnums": (1, 4), "keep_unused": True}
    given |= {"in_shardings": ({"x": split}, None, split), "out_shardings": [split]}
    fn, args = jax.jit(lambda a, b, c, d, e: [d + 1], **given), (0, {"x": x}, 1, x, x)

    static, traced = jit_options.static_and_traced(fn, args, {})

    assert (static.places, traced.places) == ((0, 2), (1, 3, 4))
    names = {"static_argnames": (), "donate_argnames": ()}
    assert jit_options.read(fn, static, args, {}) == given | names


def test_a_lowering_rule_can_learn_its_program_its_devices_and_its_scope():
    probe_p, seen = Primitive("probe"), {}

    def lower(ctx, x):
        seen["program"] = [eqn.primitive.name for eqn in internals.program_being_lowered().eqns]
        seen["devices"] = internals.Placement.of(ctx)[:2]
        seen["scope"] = "here" in internals.scope_being_lowered(ctx)
        internals.protect_result(ctx)
        internals.lower_in_turn(ctx, "x", lambda turn, _: turn, [x])
        return [x]

    probe_p.def_abstract_eval(lambda x: x)
    mlir.register_lowering(probe_p, lower, cacheable=False)
    lowered = jax.jit(jax.named_scope("here")(lambda x: probe_p.bind(x))).lower(jnp.ones(5_000))

    assert seen == {"program": ["probe"], "devices": (("cpu",), 1), "scope": True}
    assert internals._BODY in lowered.as_text(), "the main function is no longer the first"


def test_we_can_tell_when_jax_traces_and_which_arrays_are_its_own():
    seen = []
    look = lambda x: seen.append(
        (internals.is_tracing(), internals.is_in_loop(), internals.is_device_array_type(type(x)))
    )

    look(jnp.ones(1)), jax.jit(look)(1.0), lax.map(look, jnp.ones(1))

    assert seen == [(False, False, True), (True, False, False), (True, True, False)]
