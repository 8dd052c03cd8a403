"""When Equinox moves something that we rely on, the test that fails here names it."""

import equinox as eqx
import jax.numpy as jnp
import pytest

from monitor_client.tracing import equinox_internals, jax_internals

pytestmark = pytest.mark.unsampled


def test_filter_jit_calls_a_jax_jit_that_a_copy_can_replace():
    called = []
    spy = lambda jitted: lambda *given: called.append(type(jitted)) or jitted(*given)

    copy = equinox_internals.with_inner_jit(eqx.filter_jit(lambda x: x + 1), spy)

    assert copy is not None, "eqx.filter_jit no longer keeps its jax.jit in _cached"
    assert (copy(jnp.ones(())), called) == (2, [jax_internals.JITTED])
