"""Puts each finding under the one that explains it, so that one cause is one finding."""

from monitor_core.health.findings import Finding

_SYMPTOMS = {"not_learning", "overfit", "spike"}
_OF_LAYERS = {"dead_units", "vanishing_gradients", "lost_updates"}
_EXPLAINS = {
    "non_finite": _SYMPTOMS | _OF_LAYERS,
    "dead_units": _SYMPTOMS | {"blow_up", "vanishing_gradients", "lost_updates"},
    "vanishing_gradients": {"not_learning", "lost_updates"},
    "lost_updates": {"not_learning"},
    "blow_up": _SYMPTOMS | {"blow_up"},
    "not_learning": {"overfit", "spike"},
}
"""By the kind of a problem. No kind explains one above it."""


def nested(findings: list[Finding]) -> list[Finding]:
    """Problems first. A finding that shows in a chain which its cause does not stays apart."""
    left = sorted(findings, key=lambda each: each.severity != "problem")
    for kind, effects in _EXPLAINS.items():
        for cause in [each for each in left if (each.kind, each.severity) == (kind, "problem")]:
            if cause in left:
                others = (each for each in left if each.kind in effects and each is not cause)
                own = [each for each in others if _chains(each) <= _chains(cause)]
                whole = cause.model_copy(update={"consequences": own})
                left = [whole if each is cause else each for each in left if each not in own]
    return left


def _chains(finding: Finding) -> set[int | None]:
    return {*finding.chains, finding.evidence.chain if finding.evidence else None}
