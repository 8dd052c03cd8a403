"""What each program of programs.py stores, worked out with NumPy alone."""

from dataclasses import dataclass, field

import numpy as np

CONFIG = {"optimiser": {"rate": 0.1, "betas": [0.9, 0.999]}, "note": "größer", "seed": None}
EXTREMES = {
    "bool": np.array([[True, False], [False, False], [True, True]]),
    "int8": np.array([-128, 0, 127], np.int8),
    "int64": np.array([-(2**63), 2**53 + 1, 2**63 - 1], np.int64),
    "uint64": np.array([0, 2**63 + 1, 2**64 - 1], np.uint64),
    "float16": np.array([65504, -0.0, 6e-8], np.float16),
    "float32": np.array([[np.nan, -0.0], [np.inf, 1e-45], [-np.inf, 0.1]], np.float32),
    "float64": np.arange(18).reshape(3, 2, 3) / 7,
    "complex64": np.array([1 + 2j, -0.1j, 3e38], np.complex64),
}
# Where each chain starts, and its number of draws. The third fit has another shape.
FITS = [([0.0, 50.0], 6), ([100.0, 150.0], 4), ([[1000.0, 2000.0], [3000.0, 4000.0]], 5)]


@dataclass
class Series:
    name: str
    keys: list
    """The attempt, chain and step of each row, in order of arrival."""
    leaves: dict
    """By path."""
    replaced: range | tuple = ()
    """The rows that a later attempt has replaced."""

    @property
    def columns(self):
        """By the names of their arrays, but for ``wall_time``."""
        attempt, chain, step = zip(*self.keys, strict=True)
        return {
            "attempt": np.array(attempt, np.int32),
            "chain": np.array(chain, np.int32),
            "step": np.array(step, np.int64),
            **{array_name(path): values for path, values in self.leaves.items()},
        }

    @property
    def current(self):
        """The row that counts, for each chain and step that has one."""
        rows = enumerate(self.keys)
        return {(chain, step): row for row, (_, chain, step) in rows if row not in self.replaced}


@dataclass
class Run:
    series: dict
    """By folder."""
    status: str = "finished"
    config: dict = field(default_factory=dict)
    progress: dict = field(default_factory=dict)


def array_name(path):
    return path.replace("/", ".") or "value"


def losses(*stretches, replaced=()):
    """Each stretch is an attempt, a chain and its steps."""
    keys = [(attempt, chain, step) for attempt, chain, steps in stretches for step in steps]
    values = np.array([1000 * attempt + 100 * chain + step for attempt, chain, step in keys], "f4")
    return {"loss": Series("loss", keys, {"": values}, replaced)}


def _dtypes():
    leaves = {
        "others/0": np.array([0.5, 1.5, 2.5], np.float32),
        "others/1": np.array([[0, 0], [0, 1], [0, 2]], np.uint32),
        "others/2": np.zeros((3, 0, 2), np.float32),
        **{f"plain/{name}": EXTREMES[name] for name in sorted(EXTREMES)},
    }
    return {"model.état": Series("model/état", [(0, 0, 0), (0, 0, 10), (0, 0, 20)], leaves)}


def _chains():
    keys = [(0, chain, step) for step in range(8) for chain in range(3)]
    mu = np.array([100 * chain + step for _, chain, step in keys], np.float32)
    return {
        "posterior": Series("posterior", keys, {"mu": mu, "z": np.stack([mu, -mu], axis=1)}),
        "sample_stats": Series("sample_stats", keys, {"diverging": mu == 105}),
    }


def _fits(name, attempts):
    """The last of these attempts replaces the others."""
    warming = name == "warmup_posterior"
    keys = [
        (attempt, chain, step)
        for attempt in attempts
        for step in range(2 if warming else FITS[attempt][1])
        for chain in range(2)
    ]
    first = 1 if warming else 3
    mu = np.array([np.add(FITS[fit][0][chain], first + step) for fit, chain, step in keys], "f4")
    return Series(name, keys, {"mu": mu}, range(sum(key[0] < attempts[-1] for key in keys)))


def _bar(done, total):
    return {"done": done, "total": total}


RUNS = {
    "dtypes": Run(_dtypes(), config=CONFIG),
    "chains": Run(_chains(), progress={"sampling": _bar(8, 8)}),
    "resumed": Run(
        losses(
            (0, 0, range(10)),
            (0, 1, range(10)),
            (1, 0, range(3, 6)),
            (1, 1, range(7, 10)),
            replaced=(*range(3, 10), *range(17, 20)),
        ),
        config={"rate": 0.5},
    ),
    "refit": Run(
        {
            "warmup_posterior": _fits("warmup_posterior", [0, 1]),
            "posterior": _fits("posterior", [0, 1]),
            "warmup_posterior_2": _fits("warmup_posterior", [2]),
            "posterior_2": _fits("posterior", [2]),
        },
        progress={"warmup": _bar(2, 2), "sampling": _bar(5, 5)},
    ),
    "stopped": Run(losses((0, 0, range(5))), "stopped", progress={"progress": _bar(5, 100)}),
    "killed": Run(losses((0, 0, range(10)))),
    "unsent": Run(losses((0, 0, range(5))), config=CONFIG, progress={"progress": _bar(5, 5)}),
}
"""Once all their rows have reached a server."""

SPOOLED = ("killed", "unsent")
STORED = {name: run for name, run in RUNS.items() if name not in SPOOLED}
STORED["killed"] = Run(losses((0, 0, range(5))), "running")
"""As they are in a release's fixtures. The rest waits in the spool there."""
