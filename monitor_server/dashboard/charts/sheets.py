"""The rows behind a line chart, as CSV. The page adds the headings, and joins its lines."""

import csv
import io
from collections.abc import Iterator
from itertools import repeat

from monitor_core.analysis import finish
from monitor_core.analysis.current import CurrentSeries
from monitor_core.analysis.rows import batch_rows
from monitor_core.analysis.timeline import Timeline
from monitor_core.names import as_cell, printable
from monitor_core.protocol.layout import WALL_TIME
from monitor_server.dashboard.charts import values
from monitor_server.dashboard.charts.views import Trace


class NamedTrace(Trace):
    name: str


def csv_pieces(series: CurrentSeries, line: NamedTrace, started: float) -> Iterator[bytes]:
    rows, leaf = series.rows, series.layout.leaves[line.leaf]
    # In their own dtype, values have the shortest text that reads back as the same.
    recorded = line.measure in ("element", "min", "max") and leaf.dtype.startswith("float")
    name, length = as_cell(printable(line.name)), batch_rows(leaf)
    for chain in line.chains:
        finish((timeline := Timeline(chain)).scan_all(rows, series.cuts, series.repeats))
        for start in range(0, len(timeline.index.row), length):
            places = timeline.index.row[start : start + length]
            steps = timeline.index.step[start : start + length]
            seconds = values.seconds(rows.take(WALL_TIME, places), started).round(6)
            if line.window:
                x = seconds if line.axis == "time" else steps
                inside = (line.window[0] <= x) & (x <= line.window[1])
                places, steps, seconds = places[inside], steps[inside], seconds[inside]
            if len(places):
                found = values.measured(rows, line, places).astype(
                    leaf.dtype if recorded else float
                )
                columns = steps.tolist(), seconds.tolist(), found.astype(str).tolist()
                csv.writer(text := io.StringIO()).writerows(
                    zip(repeat(name), repeat(chain), *columns)
                )
                yield text.getvalue().encode()
