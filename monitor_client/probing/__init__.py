"""``probe``. The ``graph`` of a step shows its ``layers``, their ``activations`` and ``updates``.

``measuring`` rebuilds the step to return only their statistics, and the ``wrapper`` runs that.
"""
