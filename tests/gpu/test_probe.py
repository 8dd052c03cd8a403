"""``probe`` on an accelerator. The model is a lookup, since there is no library for products."""

import jax
import jax.numpy as jnp

import monitor_client as mc
from monitor_client.nans.invocation import Invocation
from monitor_client.probing.program import Programs

from harness.compiling import compiled

TABLE, TOKENS = jnp.ones((256, 64)), jnp.arange(32)


def step(table, tokens, i):
    loss, grad = jax.value_and_grad(lambda table: jnp.tanh(table[tokens]).sum())(table)
    mc.snapshot("loss", loss, i)
    return table - 0.1 * grad


def test_no_call_from_python_waits_even_if_the_step_records():
    assert compiled(jax.jit(step), TABLE, TOKENS, 0).waits
    assert not compiled(mc.probe(jax.jit(step)), TABLE, TOKENS, 0).waits


def test_nor_does_the_second_program():
    call = Invocation(step, (), (TABLE, TOKENS, 0), {})
    program = Programs(()).of(call)

    assert [layer.kind for layer in program.layers] == ["embedding"]
    assert not compiled(jax.jit(program.jax_monitor_probe), call.leaves).waits
