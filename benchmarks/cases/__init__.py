"""Sets of real runs, healthy and broken, for ``python -m benchmarks.verdicts``. A set is one file.

A case is a function that records one run, marked ``@healthy`` or ``@broken(kind, ...)``. The run is
opened for it. A case that resumes its run, or gives it options, takes one argument instead, and
calls that as it would call ``mc.run``.
"""


def healthy(case):
    case.causes = ()
    return case


def broken(*causes):
    """Each of ``causes`` is a kind of finding that would name the fault rightly."""

    def mark(case):
        case.causes = causes
        return case

    return mark
