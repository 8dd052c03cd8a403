// From a trace's cells to the points of its lines. docs/formats/feed.md lists a cell's fields.

import type { Range } from "../api";
import type { Point } from "../plot/Plot";
import type { Path } from "../plot/strokes";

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
