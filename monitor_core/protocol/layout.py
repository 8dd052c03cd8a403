"""The store's format version, the names of its fixed files, and the order of its columns."""

from monitor_core.protocol import records
from monitor_core.protocol.records import Array, Leaf

FORMAT, STRING_FORMAT = 1, 2
"""A run has the second once it holds a string, and until then earlier releases can read it."""
METADATA = "zarr.json"
"""The file that holds a Zarr group's or array's attributes."""
LEASES = ".leases"
"""The folder in a store that has a lease for each run that is being written."""
INDEX = (
    records.STEP,
    records.CHAIN,
    Leaf(path="attempt", dtype="int32", shape=()),
    records.WALL_TIME,
)
"""The columns that come before a series' leaves."""
STEP, CHAIN, ATTEMPT, WALL_TIME, FIRST_LEAF = range(5)
"""Their places among a stored series' columns."""

Columns = tuple[Array, ...]
"""Rows, as one array for each column."""
