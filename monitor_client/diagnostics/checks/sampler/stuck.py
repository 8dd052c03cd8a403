"""Finds a chain in which nothing moved for a long stretch."""

from monitor_client.analysis import Work
from monitor_client.diagnostics.findings import Finding, Report
from monitor_client.diagnostics.memo import Memo
from monitor_client.diagnostics.sampling import Sampler, for_each_sampler
from monitor_client.diagnostics.view import Reports, RunView

RANK = 30
_DRAWS = 50
_SHARE_OF_THE_CHAIN = 0.1


def check(run: RunView, memo: Memo) -> Reports:
    return for_each_sampler(run, memo, _judge)


def _judge(sampler: Sampler) -> Work[Report]:
    mixing = yield from sampler.mixing()
    still = mixing.standstill
    if not still or still.draws < max(_DRAWS, _SHARE_OF_THE_CHAIN * mixing.draws):
        return Report()
    finding = Finding(
        kind="stuck",
        title="stuck chain",
        text=f"Chain {still.chain} of {sampler.draws.name} did not move from step {still.step:,} "
        f"to {still.until:,}.",
        advice="Every proposal was rejected. Lower the step size, or reparametrise.",
        evidence=mixing.elements[0].evidence.model_copy(update=still.model_dump(exclude={"draws"})),
        shown_in="sampler",
    )
    return Report(findings=[finding])
