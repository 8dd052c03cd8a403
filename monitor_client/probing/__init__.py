"""``probe``. The ``graph`` of a step shows its ``layers``, their ``activations`` and ``updates``.

``measuring`` rebuilds the step as a ``program`` that returns only their statistics. The ``wrapper``
runs that, and also watches the step's ``keys`` and holds a ``stopwatch`` to it.
"""
