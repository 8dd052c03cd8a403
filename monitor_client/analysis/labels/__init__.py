"""Labels give an element a name such as ``z[Aitkin]``, in place of ``z[0]``.

``given`` reads them as a user or a library has them. ``axes`` matches them with a series' leaves.
"""
