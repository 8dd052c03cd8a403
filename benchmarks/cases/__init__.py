"""Sets of real runs, healthy and broken, for ``python -m benchmarks.verdicts``. A set is one file.

A case is a function that records one run, marked ``@healthy`` or ``@broken(kind, ...)``. The run is
opened for it. A case that resumes its run, or gives it options, takes one argument instead, and
calls that as it would call ``mc.run``.
"""


def healthy(case):
    case.causes = ()
    return case


def broken(*causes, naming=()):
    """Each of ``causes`` is a kind of finding that would name the fault rightly.

    ``naming`` is the parameter at fault, if there is one, or several of which any would be right.
    """

    def mark(case):
        case.causes = causes
        case.naming = (naming,) if isinstance(naming, str) else naming
        return case

    return mark
