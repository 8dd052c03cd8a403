// From a trace's cells to the points of its lines. docs/formats/feed.md lists a cell's fields.

import type { Range, Trace } from "../api";
import { chainAt, chainColour, countChains } from "../chains";
import type { Topic } from "../data/hooks";
import { axisScalars, lanesIn, sectionsKey, sectionsOf } from "../data/run";
import type { Feed } from "../data/source";
import type { Entry } from "../leaves";
import { extent } from "../plot/axes";
import type { Point } from "../plot/Plot";
import type { Path } from "../plot/strokes";
import { type Placing, placingBy } from "./placing";

export interface Span {
  rows: number;
  nonFinite: number;
  mean: number;
  first: Point;
  last: Point;
  low: Point;
  high: Point;
  odd: Point;
}

export interface Line {
  key: string;
  chain: number;
  attempt: number;
  /** Whether a later attempt has replaced its rows. */
  replaced: boolean;
  spans: Span[];
}

/** By chain, with those that were replaced first, and then from old to new. */
export function linesOf(cells: Float64Array[]): Line[] {
  const found = new Map<string, Line>();
  for (const cell of cells) {
    const [chain = 0, attempt = 0, , replaced, , rows = 0, nonFinite = 0, total = 0] = cell;
    const key = `${chain},${attempt},${replaced}`;
    const line = found.get(key) ?? { key, chain, attempt, replaced: !!replaced, spans: [] };
    found.set(key, line);
    const point = (at: number): Point => [cell[at] ?? 0, cell[at + 1] ?? 0];
    const [first, last, low, high, odd] = [point(8), point(10), point(12), point(14), point(16)];
    line.spans.push({
      rows,
      nonFinite,
      mean: total / (rows - nonFinite),
      first,
      last,
      low,
      high,
      odd,
    });
  }
  for (const line of found.values()) line.spans.sort((a, b) => a.first[0] - b.first[0]);
  return [...found.values()].sort(
    (a, b) => a.chain - b.chain || +b.replaced - +a.replaced || a.attempt - b.attempt,
  );
}

/**
 * Each span's extremes, and its ends unless the next span adjoins. NaN or infinity is a gap. Between
 * steps with repeats, the line runs from mean to mean.
 */
export function pathOf({ spans }: Line): Path {
  const [xs, ys]: [number[], number[]] = [[], []];
  function add(point: Point): void {
    if (point[0] === xs[xs.length - 1] && point[1] === ys[ys.length - 1]) return;
    xs.push(point[0]);
    ys.push(point[1]);
  }
  spans.forEach((span, i) => {
    const { first, low, high, last } = span;
    if (first[0] === last[0] && span.rows > 1 && !span.nonFinite) {
      const mean: Point = [first[0], span.mean];
      for (const point of [mean, low, high, mean]) add(point);
      return;
    }
    if (!adjoin(spans[i - 1], span)) add(first);
    if (span.nonFinite < span.rows) {
      add(low[0] <= high[0] ? low : high);
      add(low[0] <= high[0] ? high : low);
    }
    if (!adjoin(span, spans[i + 1])) add(last);
  });
  return { xs, ys };
}

/** Two spans of like widths, with less than that between them: a pixel or two in all. */
function adjoin(a: Span | undefined, b: Span | undefined): boolean {
  if (!a || !b || a.nonFinite || b.nonFinite) return false;
  const [one, other] = [a.last[0] - a.first[0], b.last[0] - b.first[0]];
  return b.first[0] - a.last[0] < Math.min(one, other) && one < 2 * other && other < 2 * one;
}

/** The part in a range, with the point beyond it at either end. */
export function within({ xs, ys }: Path, [from, to]: Range): Path {
  const [inside, last] = [xs.findIndex((x) => x >= from), xs.findLastIndex((x) => x <= to)];
  const start = inside < 0 ? xs.length - 1 : Math.max(inside - 1, 0);
  return { xs: xs.slice(start, last + 2), ys: ys.slice(start, last + 2) };
}

/** The values that the y axis must span: those in the range, or else those that cross it. */
export function heights({ xs, ys }: Path, [from, to]: Range): number[] {
  const inside = ys.filter((_, i) => from <= (xs[i] ?? 0) && (xs[i] ?? 0) <= to);
  return inside.length || ys.length < 2 ? inside : ys;
}

/** The lower and the upper edge of a line give or take its `error`, span by span. */
export function bandOf({ spans }: Line, error: Line): Path[] {
  let at = 0;
  const errors = spans.map(({ first, last }) => {
    while ((error.spans[at]?.last[0] ?? first[0]) < first[0]) at++;
    const span = error.spans[at];
    return span && span.first[0] <= last[0] ? span.mean : Number.NaN;
  });
  const xs = spans.map(({ first, last }) => (first[0] + last[0]) / 2);
  return [
    { xs, ys: spans.map(({ low }, i) => low[1] - (errors[i] ?? 0)) },
    { xs, ys: spans.map(({ high }, i) => high[1] + (errors[i] ?? 0)) },
  ];
}

export interface LineTopic extends Topic<Trace> {
  /** Otherwise each line has its chain's. */
  name?: string;
  colour?: string;
  /** Its place among splits that share their chains' colours, and differ in their strokes. */
  split?: number;
  /** The scalar whose value is this one's error, drawn as a band. */
  error?: Pick<Trace, "folder" | "leaf">;
}

export const lanesOf = ({ feed, subject }: LineTopic) => lanesIn(feed.view, subject.folder);

/** What the names and colours of the lines depend on. A sweep's may come after its picture. */
export const naming = (topics: LineTopic[]) => [
  topics.map(({ name, colour }) => [name, colour]).join(),
  ...topics.map(lanesOf),
];

/** One chain of one topic. Each list has its attempts, oldest first. */
export interface Family {
  key: string;
  name: string;
  colour: string;
  split?: number;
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
  against?: string,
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
    const label = lanesOf(topic)?.names[chain] ?? String(chain);
    const { split } = topic;
    const name = topic.name && chains.length > 1 ? `${topic.name} ${label}` : topic.name;
    const scalar = across && (shared ? across : own(across));
    return {
      key: `${split === undefined ? at : 0}.${chain}`,
      name: (split === undefined && name) || label,
      colour: (split === undefined && topic.colour) || chainColour(chain),
      split,
      source: JSON.stringify([topic.feed.runId, topic.subject.folder, chain]),
      dtype: dtypeOf(topic),
      lines: own(all),
      smoothed: own(smoothed),
      errors: own(errors),
      across: scalar && { lines: scalar, placing: placingBy(scalar, against) },
    };
  });
}

// Another scalar as the x axis. The zoom and the cursor stay in steps; only the drawing moves.

const known = new WeakMap<Feed, { key: string; scalars: Map<string, Entry> }>();

function scalarsIn(feed: Feed): Map<string, Entry> {
  const [key, found] = [sectionsKey(feed.view), known.get(feed)];
  if (found?.key === key) return found.scalars;
  const scalars = new Map(axisScalars(sectionsOf(feed.view)).map((each) => [each.fullName, each]));
  known.set(feed, { key, scalars });
  return scalars;
}

/** The scalar with this full name in a topic's run: its only chain, or else the topic's chains. */
export function scalarBeside(
  { feed, subject }: Topic<Trace>,
  name: string,
): Topic<Trace> | undefined {
  const entry = scalarsIn(feed).get(name);
  if (!entry) return undefined;
  const { folder, index } = entry;
  const ranges = feed.view.state?.series.find((each) => each.folder === folder)?.chains ?? [];
  const chains = countChains(ranges) === 1 ? [chainAt(ranges, 0)] : subject.chains;
  return { feed, subject: { kind: "lines", folder, leaf: index, chains } };
}

export function moved({ xs, ys }: Path, placing: Placing): Path {
  const places = xs.map(placing);
  const placed = (_: number, i: number) => Number.isFinite(places[i]);
  return { xs: places.filter(placed), ys: ys.filter(placed) };
}

/** A drawn point, and its step. */
export type Placed = [x: number, y: number, step: number];

const HEIGHT_COUNTS = 0.05;

/** Of the point nearest across. Where a line doubles back, the height decides. */
export function stepNear(points: Placed[], [x, y]: Point, across: Range, up: Range): number {
  const distances = points.map(
    (point) =>
      Math.abs((point[0] - x) / (across[1] - across[0])) +
      HEIGHT_COUNTS * (Math.abs((point[1] - y) / (up[1] - up[0])) || 0),
  );
  return points[distances.indexOf(extent(distances)?.[0] ?? 0)]?.[2] ?? 0;
}

/** The steps to zoom to, so that the axis goes from `shown` to `asked`. */
export function stepsFor(points: Placed[], asked: Range, shown: Range, steps: Range): Range {
  const inside = extent(
    points.flatMap(([x, , step]) => (asked[0] <= x && x <= asked[1] ? step : [])),
  );
  if (inside && asked[1] - asked[0] < shown[1] - shown[0]) return inside;
  const scale = (steps[1] - steps[0]) / (shown[1] - shown[0]);
  return asked.map((end) => steps[0] + (end - shown[0]) * scale) as Range;
}
