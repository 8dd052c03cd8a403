"""Finds elements on which the chains disagree, and says what was judged of a series of draws."""

from monitor_core.analysis import estimates
from monitor_core.health import convergence
from monitor_core.health.findings import Diagnostics, Finding, Report, Worst
from monitor_core.health.mixing import Mixing
from monitor_core.health.sampler import Sampler, and_others, with_mixing

KIND = "r_hat"
RANK = 50
LANE = "slow"
_HIGHEST_SHOWN = 1e9  # JSON has no infinity


@with_mixing
def check(sampler: Sampler, found: Mixing) -> Report:
    name = sampler.draws.name
    if "ess" not in found.worst:
        return Report(unjudged=[_why_not(sampler, found)])
    growth = sampler.growth(found)
    report = Report(
        findings=_findings(sampler, found, growth),
        diagnostics=[_diagnostics(name, found)],
        notes=[f"{name}: {note}" for note in _notes(found)],
    )
    if growth != 1:
        report.outlooks.append(convergence.outlook(sampler, found))
    if growth != 1 and not (found.passes and found.chains == sampler.chains):
        report.unjudged.append(f"{name} is still being drawn.")
    elif (memory := found.failing.get("remembering")) and "never_forgetting" not in found.failing:
        report.unjudged.append(
            f"The chains of {name} are too short to show that they mix: their last draws of "
            f"{memory.name} still depend on their first. Draw more."
        )
    else:
        figures = "ESS" if found.chains == 1 else f"{'nested ' * found.nested}R-hat and ESS"
        count = found.elements - found.motionless
        elements = f"{count:,} element{'s' * (count != 1)}"
        report.judged.append(f"{figures} of {name} ({elements})")
    return report


def _findings(sampler: Sampler, found: Mixing, growth: float | None) -> list[Finding]:
    name, late = sampler.draws.name, growth == 1 or convergence.is_late(found, growth)
    advice = "The chains disagree. Run them longer, or reparametrise."
    unmuted = {key: sampler.unmuted(KIND, own) for key, own in found.by_leaf.items()}
    failing = unmuted.get("r_hat")
    if failing and (growth == 1 or convergence.r_hat_is_lost(found, failing[0], growth)):
        worst = failing[0]
        figure, shown = (
            "Nested R-hat" if found.nested else "R-hat",
            convergence.show_r_hat(worst.value),
        )
        title = f"R-hat {shown}"
        text = f"{figure} of {sampler.name_of(worst)} is {shown}, above {found.highest_r_hat}"
    elif late and (failing := unmuted.get("never_forgetting")):
        worst, title = failing[0], "chains apart"
        text = (
            f"The chains of {name} keep to places of their own: in {worst.name}, their first and "
            f"last quarters have a correlation of {worst.value:.2f}"
        )
    elif growth == 1 and (failing := unmuted.get("drifting")):
        worst = failing[0]
        title, advice = "still drifting", "The chains have not settled. Warm them up for longer."
        text = (
            f"The chains of {name} drift together: in {worst.name}, their second half is "
            f"{worst.value:.2f} standard deviations from their first"
        )
    else:
        return []
    # Until the end, most of the others only need more draws.
    text += "." + and_others(failing, found.in_full < found.elements) * (growth == 1)
    advice = convergence.OF_MODES if found.has_modes(worst.leaf) else advice + sampler.about_warmup
    return [sampler.finding(worst, kind=KIND, title=title, text=text, advice=advice)]


def _why_not(sampler: Sampler, found: Mixing) -> str:
    name, yet = sampler.draws.name, " yet" if sampler.run.live else ""
    if not found.elements:
        others = " that are not ignored" * bool(sampler.parameters.ignored)
        return f"{name} has no real numbers{others}."
    if not found.draws and sampler.warmup is not None:
        return f"{name} has no draws{yet} after its warm-up, which ends at step {sampler.warmup:,}."
    if found.draws < estimates.FEWEST_DRAWS:
        return f"{name} has fewer than {estimates.FEWEST_DRAWS} draws a chain."
    return f"No element of {name} has finite draws that differ{yet}."


def _notes(found: Mixing) -> list[str]:
    notes = []
    if found.passes and (chance := found.failing.get("by_chance")):
        who = chance.name if chance.among == 1 else f"{chance.among:,} elements"
        notes.append(
            f"{who} missed a threshold, by no more than chance explains"
            + (f" (R-hat {convergence.show_r_hat(chance.value)} at most)." if chance.value else ".")
        )
    if found.motionless:
        verb = (
            "elements never move, and have"
            if found.motionless > 1
            else "element never moves, and has"
        )
        notes.append(f"{found.motionless:,} {verb} no ESS.")
    if found.in_full < found.elements:
        notes.append(f"all elements were screened, and the worst {found.in_full:,} judged in full.")
    if found.chains_left_out:
        chains = found.chains + found.chains_left_out
        notes.append(f"R-hat and ESS are of the longest {found.chains:,} of its {chains:,} chains.")
    if found.thinned:
        notes.append(f"R-hat and ESS are of {found.draws:,} evenly spaced draws a chain.")
    return notes


def _diagnostics(name: str, found: Mixing) -> Diagnostics:
    r_hat, bulk, tail = (
        Worst(name=each.name, value=min(each.value, _HIGHEST_SHOWN)) if each else None
        for each in map(found.worst.get, ("r_hat", "ess_bulk", "ess_tail"))
    )
    chains, draws = found.chains, found.draws
    return Diagnostics(
        series=name, chains=chains, draws=draws, r_hat=r_hat, ess_bulk=bulk, ess_tail=tail
    )
