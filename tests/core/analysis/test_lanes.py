import pytest

from monitor_core.analysis.lanes import Lanes, is_seed
from monitor_core.protocol.records import Description


@pytest.mark.parametrize(
    "name",
    [
        *["seed", "SEED", "data_seed", "train.seed", "seed2", "randomSeed", "seed_model", "seeds"],
        *["rng", "prng_key", "random_state", "model.key", "seeds.data"],
    ],
)
def test_a_seed_is_known_by_its_name(name):
    assert is_seed(name)


@pytest.mark.parametrize(
    "name",
    [
        *[
            "n_seeds",
            "num_seeds",
            "NUM_SEEDS",
            "nseeds",
            "numSeeds",
            "seed_count",
            "seeds_per_task",
        ],
        *[
            "num_seed_steps",
            "seed_episodes",
            "rng_impl",
            "key_size",
            "sort_key",
            "speed",
            "seeding",
        ],
    ],
)
def test_a_setting_that_only_speaks_of_seeds_is_none(name):
    assert not is_seed(name)


def test_a_lane_is_named_by_the_settings_that_differ_with_as_few_digits_as_tell_them_apart():
    rates = (0.0031622776601683794, 0.0031622776601683794, 0.1, 0.1)
    lanes = Lanes({"lr": rates, "seed": (0, 1, 0, 1), "net": ("mlp",) * 4})

    assert [lanes.name(1), lanes.name(2, seeds=False)] == ["lr=0.003162 seed=1", "lr=0.1"]
    assert lanes.group.tolist() == [0, 0, 2, 2]
    assert Lanes({"seed": (3, 4)}).group.tolist() == [0, 0]


def test_a_sweep_keeps_its_own_settings_beside_one_whose_settings_compare_equal():
    sweeps = [{"*": Description(chains={"bias": own})} for own in [(0, 1), (False, True)]]

    assert [Lanes.of(each).name(1) for each in sweeps] == ["bias=1", "bias=true"]
