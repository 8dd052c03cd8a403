// Gathers what is drawn for each entry of a line chart's legend.

import type { Trace } from "../api";
import { chainColour } from "../chains";
import type { Topic } from "../live/following";
import { type Placing, placingBy } from "./against";
import { type Line, linesOf } from "./traces";

export interface LineTopic extends Topic<Trace> {
  /** Otherwise each line has its chain's. */
  name?: string;
  colour?: string;
  /** The scalar whose value is this one's error, drawn as a band. */
  error?: Pick<Trace, "folder" | "leaf">;
}

/** One chain of one topic. Each list has its attempts, oldest first. */
export interface Family {
  key: string;
  name: string;
  colour: string;
  /** The same for families that are of the same rows. */
  source: string;
  /** Of its values, if they are recorded ones and not worked out. */
  dtype?: string;
  lines: Line[];
  smoothed: Line[];
  errors: Line[];
  /** The scalar that is the x axis, if one is. */
  across?: { lines: Line[]; placing: Placing };
}

export function dtypeOf({ feed, subject }: Topic<Trace>): string | undefined {
  if (subject.measure === "norm") return undefined;
  if (subject.measure === "non_finite") return "int64";
  return feed.view.layouts.find(({ folder }) => folder === subject.folder)?.leaves[subject.leaf]
    ?.dtype;
}

type Cells = Float64Array[] | undefined;

export function familiesOf(
  topic: LineTopic,
  at: number,
  cells: Record<"values" | "smoothed" | "errors" | "across", Cells>,
): Family[] {
  const [all, smoothed, errors] = [cells.values, cells.smoothed, cells.errors].map((each) =>
    linesOf(each ?? []),
  ) as [Line[], Line[], Line[]];
  const across = cells.across && linesOf(cells.across).filter((line) => !line.replaced);
  const shared = across && new Set(across.map(({ chain }) => chain)).size === 1;
  const chains = [...new Set(all.map(({ chain }) => chain))];
  return chains.map((chain) => {
    const own = (lines: Line[]) =>
      lines.filter((line) => line.chain === chain && !(across && line.replaced));
    const name = topic.name && chains.length > 1 ? `${topic.name} ${chain}` : topic.name;
    const scalar = across && (shared ? across : own(across));
    return {
      key: `${at}.${chain}`,
      name: name ?? String(chain),
      colour: topic.colour ?? chainColour(chain),
      source: JSON.stringify([topic.feed.runId, topic.subject.folder, chain]),
      dtype: dtypeOf(topic),
      lines: own(all),
      smoothed: own(smoothed),
      errors: own(errors),
      across: scalar && { lines: scalar, placing: placingBy(scalar) },
    };
  });
}
