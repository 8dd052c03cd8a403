"""When Flax moves something that ``trace_nans`` relies on, the test that fails here names it."""

import jax
import jax.numpy as jnp
from flax import nnx

from monitor_client.nans import flax_internals as flax
from monitor_client.tracing.leaves import path_of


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
