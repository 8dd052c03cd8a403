"""Judges draws that are particles. They form no chain, so R-hat and its ESS do not apply."""

import math

import numpy as np

from monitor_core.analysis import Work, statistics
from monitor_core.analysis.current import CurrentSeries
from monitor_core.health import losses
from monitor_core.health.examination import Memo, Reports, RunView
from monitor_core.health.findings import Evidence, Finding, Report

KIND = "particle_ess"
RANK = 55
_ENOUGH_ESS = 100
_ENOUGH_SHARE = 0.1
"""Of the particles. A small population has not collapsed just because it is small."""


def check(run: RunView, memo: Memo) -> Reports:
    found = Report()
    for draws in run.current.with_role("draws"):
        if draws.is_particles:
            found += yield from _judge(run, draws)
            yield found


def _judge(run: RunView, draws: CurrentSeries) -> Work[Report]:
    smc = draws.beside(statistics.SMC)
    ess = yield from statistics.of(smc, (statistics.PARTICLES_ESS,), None)
    if smc is None or ess is None:
        text = f"{draws.name} holds draws of an approximation, which R-hat and ESS cannot judge."
        has_a_loss = any(map(losses.among, run.series()))
        return Report(notes=[text]) if has_a_loss else Report(unjudged=[text])
    report = Report(judged=[f"the ESS of the particles of {draws.name}"])
    temperature = yield from statistics.of(smc, (statistics.TEMPERATURE,), None)
    if temperature:
        chains = temperature.index.chain
        reached = temperature.values[np.append(chains[1:] != chains[:-1], True)].min()
        if reached < statistics.FULL_TEMPERATURE:
            report.unjudged.append(
                f"The temperature of {smc.name} is {reached:.6g}, below 1, so its particles are "
                "not yet the posterior."
            )
    count = int(draws.tracks.last_step.max()) + 1
    at = int(np.argmin(np.nan_to_num(ess.values, nan=np.inf)))
    if ess.values[at] < min(_ENOUGH_ESS, _ENOUGH_SHARE * count):
        lowest, step = math.floor(ess.values[at]), int(ess.index.step[at])
        chain = int(ess.index.chain[at])
        finding = Finding(
            kind=KIND,
            title=f"particle ESS {lowest}",
            text=f"The ESS of the {count:,} particles of {draws.name} fell to {lowest} at step "
            f"{step:,} of {draws.chain_name(chain)}.",
            advice="A few particles carried all the weight, so the posterior and the evidence are "
            "noisy. Take smaller steps, as adaptive_tempered_smc does, or use more particles.",
            series=smc.name,
            evidence=Evidence(folder=smc.folder, leaf=ess.leaf, chain=chain, step=step),
        )
        report.findings.append(finding)
    return report
