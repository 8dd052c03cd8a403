"""Each module here is one check, and is found by itself. This is a whole one::

    from monitor_core.health.findings import Report
    from monitor_core.health.window import Window, for_each_loss

    KIND, RANK = "negative_loss", 90

    @for_each_loss
    def check(window: Window) -> Report | None:
        if (value := window.recent.values[-1]) < 0 <= window.first.values[0]:
            text = f"{window.name} has fallen below zero, to {value:.3g}."
            found = window.finding(kind=KIND, title="below 0", text=text, advice="Check its sign.")
            return Report(findings=[found])

Findings of a lower ``RANK`` are graver, and are shown first. ``KIND`` is the kind of the check's
findings, if it makes any. One that may read a whole series of draws sets ``LANE = "slow"``, and
then holds up no other.

``health.window`` has the decorators for a plain function over a scalar, and ``health.sampler``
those for one over a sampler. Any other check is a generator of the type ``Check``.
"""
