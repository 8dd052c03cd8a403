"""Finds elements with too few effective draws."""

import math

from monitor_client.analysis import Work, estimates
from monitor_client.diagnostics.findings import Finding, Report
from monitor_client.diagnostics.memo import Memo
from monitor_client.diagnostics.sampling import Sampler, and_others, for_each_sampler
from monitor_client.diagnostics.view import Reports, RunView

RANK = 60


def check(run: RunView, memo: Memo) -> Reports:
    return for_each_sampler(run, memo, _judge)


def _judge(sampler: Sampler) -> Work[Report]:
    mixing = yield from sampler.mixing()
    enough = estimates.enough_ess(mixing.chains)
    if mixing.early or not (failing := [each for each in mixing.elements if each.ess < enough]):
        return Report()
    worst = min(failing, key=lambda each: each.ess)
    ess = math.floor(worst.ess)
    finding = Finding(
        kind="ess",
        title=f"ESS {ess}",
        text=f"The bulk or tail ESS of {worst.name} in {sampler.draws.name} is {ess}, below "
        f"{enough}{and_others(failing)}.",
        advice=f"Its estimates are noisy. Draw more, or reparametrise.{sampler.about_warmup}",
        evidence=worst.evidence,
        shown_in="sampler",
    )
    return Report(findings=[finding])
