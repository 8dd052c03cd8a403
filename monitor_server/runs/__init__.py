"""Which runs a store has, and the state of those that are open.

A frame goes to a ``live`` run, which adds it to its ``ledger``. The ``committer`` writes that.
"""
