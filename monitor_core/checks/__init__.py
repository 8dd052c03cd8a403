"""Each module here is one check, and is found by itself.

It has a function ``check(run, memo)`` of the type ``Check``, and a number ``RANK``. Findings of a
lower rank are graver, and are shown first. ``KIND`` is the kind of its findings, if it makes any.
One that may read a whole series of draws sets ``LANE = "slow"``, and then holds up no other.
"""
