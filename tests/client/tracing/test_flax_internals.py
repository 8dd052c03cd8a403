"""When Flax moves something that we rely on, the test that fails here names it."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from flax.errors import TraceContextError

from monitor_client.tracing import flax_internals as flax
from monitor_client.tracing import jax_internals
from monitor_client.tracing.packing import path_of

pytestmark = pytest.mark.unsampled


class Model(nnx.Module):
    def __init__(self):
        self.weight, self.count = nnx.Param(jnp.ones(2)), nnx.Variable(jnp.zeros(2))


def test_nnx_has_the_names_that_we_call():
    used = ("Pytree", "Variable", "split", "merge", "state", "update")

    assert {*used, "to_flat_state", "from_flat_state"} - set(dir(nnx)) == set()


def test_an_object_comes_apart_into_named_leaves_and_takes_back_only_what_changed():
    model = Model()
    assert flax.objects([model, 1]) == [model], "nnx.Module is no longer an nnx.Pytree"
    assert flax.count_variables([model, model]) == 2, "nnx.state repeats a shared variable"
    split = flax.split(model)
    paths = [path_of(keys).split("/")[0] for keys, _ in jax.tree.leaves_with_path(split)]
    assert paths == ["count", "weight"], "the keys of nnx.State changed"

    before, copy = split.values(), flax.merge(split)
    copy.count[...] += 1
    changed = flax.changes(copy, before)
    flax.update(model, changed)

    assert list(changed) == ["count"], "nnx.merge or nnx.state copies a variable's array"
    assert model.count[...].tolist() == [1, 1], "nnx.update no longer takes part of a state"


def add_one(model):
    model.count[...] += 1


def test_nnx_jit_calls_a_jax_jit_that_a_copy_can_replace():
    model, called = Model(), []
    spy = lambda jitted: lambda *given: called.append(type(jitted)) or jitted(*given)

    copy = flax.with_inner_jit(nnx.jit(add_one), spy)

    assert copy is not None, "nnx.jit no longer keeps its jax.jit in jitted_fn"
    copy(model)
    assert (model.count[...].tolist(), called) == ([1, 1], [jax_internals.JITTED])


def test_we_know_the_error_for_an_object_that_another_trace_changes():
    model = Model()

    with pytest.raises(TraceContextError, check=flax.is_from_another_trace):
        jax.jit(lambda: add_one(model))()
