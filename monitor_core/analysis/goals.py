"""Says which way is better for a scalar: by ``describe(goal=)``, or else by its name.

A name is as in ``list_runs``, and is read word by word. The last word that means something counts,
so ``reward_loss`` is a loss, and ``loss_scale`` and ``return_std`` have no direction.
"""

import re
from collections.abc import Iterable, Mapping

from monitor_core.protocol.records import Description, Goal

_WORD = re.compile(r"[Ff]1|[Rr]2|[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_PHRASES = re.compile(
    r"\b(cross entropy|bits per (char|dim|byte)|neg(ative)? log lik(elihood)?"
    r"|log (lik|likelihood|prob|p|density|evidence)|win rate|success rate"
    r"|error rate|free energy|m ap|io u|top k)\b"
)


def word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


LOSSES = word_set(
    "loss losses nll mse rmse mae xent xe ce bce crossentropy perplexity ppl bpc bpb bpd nelbo "
    "cost logloss bitsperchar bitsperdim bitsperbyte negloglik negloglikelihood "
    "negativeloglik negativeloglikelihood"
)
DISTANCES = word_set("fid kid mmd swd")
"""Between what a generator makes and the data."""
ERRORS = DISTANCES | word_set(
    "error err errorrate wer cer mape regret residual infidelity freeenergy"
)
LIKELIHOODS = word_set("elbo ll loglik loglikelihood likelihood logevidence")
RETURNS = word_set(
    "return returns ret reward rewards rew score winrate success successrate fitness"
)
SCORES = word_set(
    "accuracy acc auc auroc f1 r2 bleu rouge psnr ssim iou miou dice precision recall"
)
NEGATED = word_set("neg negative")
_OTHER_THINGS = word_set(
    "scale scaling weight weights coef coeff count lr time grad grads norm std var variance delta "
    "change diff ratio length len steps seconds num threshold"
)
SUMMARIES = word_set("mean avg average median total sum value")
RIVALS = word_set(
    "policy pi pg actor critic value vf v q qf td bellman dqn ppo surrogate entropy alpha g d gen "
    "generator disc discriminator adv adversarial gan real fake"
)
"""They mark the losses of RL and of GANs, whose targets move."""
HELD_OUT = word_set("val valid validation eval evaluation test dev heldout holdout")
TRAINING = word_set("train training")
RECORDS = word_set("best min lowest max highest")


def words(name: str) -> list[str]:
    """In lower case. A phrase such as ``cross_entropy`` is one word."""
    spaced = " ".join(_WORD.findall(name)).lower()
    return _PHRASES.sub(lambda phrase: phrase[0].replace(" ", ""), spaced).split()


def telling_words(name: str) -> list[str]:
    """Those of the name's last part. In ``loss/train`` and ``losses/kl``, also of the one above."""
    *above, last = map(words, name.split("/"))
    if not above or measure(last):
        return last
    qualifies = set(last) <= HELD_OUT | TRAINING | SUMMARIES
    return above[-1] + last if qualifies or set(above[-1]) <= {"loss", "losses"} else last


def measure(words: list[str]) -> str | None:
    """The word that says what is measured, such as ``loss`` or ``accuracy``."""
    if _OTHER_THINGS & set(words):
        return None
    known = LOSSES | ERRORS | LIKELIHOODS | RETURNS | SCORES
    found = [word for word in words if word in known]
    if found[-1:] == ["score"]:  # as in f1_score
        found = found[:-1] or found
    return found[-1] if found else None


def direction(name: str, described: Mapping[str, Description] | None = None) -> Goal | None:
    """``described`` is the run's. None if nothing says which way is better."""
    if described and name in described and (goal := described[name].goal):
        return goal
    if (word := measure(own := telling_words(name))) is None:
        return None
    return "min" if word in LOSSES | ERRORS or NEGATED & set(own) else "max"


def aim(names: Iterable[str], described: Mapping[str, Description]) -> str | None:
    """The scalar that a run aims at, if any of these has a direction."""
    directed = (name for name in names if direction(name, described))
    return min(
        directed,
        # The fewest words are those of a whole loss, and not of a term or of the best so far.
        key=lambda name: (
            prominence(name, described),
            not HELD_OUT & set(words(name)),
            len(set(telling_words(name)) - HELD_OUT - TRAINING - SUMMARIES),
        ),
        default=None,
    )


def prominence(name: str, described: Mapping[str, Description]) -> int:
    """Lower for a scalar that says more of how a run did. In RL, the losses say little."""
    if name in described and described[name].goal:
        return 0
    word = measure(telling_words(name))
    if word in RETURNS | DISTANCES:
        return 1
    if word is None:
        return 5
    if RIVALS & set(words(name)):
        return 4
    return 2 if word in LOSSES | {"elbo"} else 3
