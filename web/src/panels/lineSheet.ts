// The numbers of a line chart, for its CSV file.

import type { Trace } from "../api";
import type { Topic } from "../data/hooks";
import type { Source } from "../data/source";
import type { Row, Sheet } from "../plot/csv";
import type { Family } from "./traces";

/** Every current row of each line, however few of them the chart has room for. */
export async function everyRow(
  lineRows: NonNullable<Source["lineRows"]>,
  lines: [name: string, topic: Topic<Trace>][],
): Promise<Sheet> {
  const rows = lines.map(([name, { feed, subject }]) =>
    lineRows({ ...subject, run: feed.runId, name }),
  );
  return [["line", "chain", "step", "seconds", "value"], ...(await Promise.all(rows))];
}

/** Where the rows themselves are not at hand. Each span says how many it stands for. */
export const everySpan = (families: Family[], axis: string): Sheet => [
  ["line", "chain", `first ${axis}`, `last ${axis}`, "rows", "mean", "least", "greatest"],
  ...families.flatMap(({ name, lines }) =>
    lines.flatMap(({ chain, replaced, spans }) =>
      (replaced ? [] : spans).map(
        ({ first, last, rows, mean, low, high }): Row => [
          ...[name, chain, first[0], last[0]],
          ...[rows, mean, low[1], high[1]],
        ],
      ),
    ),
  ),
];
