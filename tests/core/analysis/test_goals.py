import pytest

from monitor_core.analysis import goals
from monitor_core.protocol.records import Description

DIRECTIONS = {
    "min": "val/loss TrainLoss loss/train cross_entropy eval/ppl reward_loss neg_elbo fid",
    "max": "val_acc top1_accuracy charts/episodic_return ep_rew_mean ELBO f1_score log_likelihood",
    None: "loss_scale return_std loss/grad_norm episode_length entropy glossary lr",
}


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_a_name_says_which_way_is_better(direction):
    assert {goals.direction(name) for name in DIRECTIONS[direction].split()} == {direction}


def test_a_goal_wins_over_a_name():
    assert goals.direction("elbo", {"elbo": Description(goal="min")}) == "min"


@pytest.mark.parametrize(
    "names",
    [
        "td_loss loss episode_return",
        "d_loss g_loss fid",
        "kl_loss accuracy loss",
        "loss val/accuracy val/loss",
        "critic_loss accuracy",
        "loss return gap",
    ],
)
def test_the_aim_is_a_goal_then_a_return_then_the_whole_loss(names):
    assert goals.aim(names.split(), {"gap": Description(goal="min")}) == names.split()[-1]
