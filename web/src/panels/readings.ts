// What a line chart says in numbers. Each is a recorded value, with the steps of its own rows.

import type { Range } from "../api";
import * as format from "../format";
import type { Point } from "../plot/Plot";
import type { AxisName } from "./timeline";
import type { Line, Span } from "./traces";

/** Where some rows lie, as steps or seconds. */
interface Interval {
  from: number;
  to: number;
}

/** The least and the greatest value of the rows there. */
export interface Reading extends Interval {
  low: number;
  high: number;
  replaced: boolean;
}

export const samePlace = (a: Interval, b: Interval) => a.from === b.from && a.to === b.to;

const distance = ({ from, to }: Interval, x: number) => Math.max(from - x, x - to, 0);

export function nearest<T extends Interval>(intervals: T[], x: number): T | undefined {
  const distances = intervals.map((each) => distance(each, x));
  return intervals[distances.indexOf(Math.min(...distances))];
}

const ofPoint = ([x, y]: Point) => ({ from: x, to: x, low: y, high: y });

/** Of a span that reaches out of the window, only the points that are known to lie inside. */
function partsOf(span: Span, [from, to]: Range) {
  const { first, last, low, high, odd, nonFinite } = span;
  if (from <= first[0] && last[0] <= to) {
    return nonFinite
      ? [ofPoint(odd)]
      : [{ from: first[0], to: last[0], low: low[1], high: high[1] }];
  }
  return pointsOf(span, [from, to]).map(ofPoint);
}

const pointsOf = ({ first, low, high, odd, last, rows, nonFinite }: Span, [from, to]: Range) =>
  [first, ...(nonFinite < rows ? [low, high] : []), odd, last].filter(
    ([x]) => from <= x && x <= to,
  );

/** Of one chain's lines, from old to new: the last row in the window, with its repeats. */
export function lastReading(lines: Line[], window: Range): Reading | undefined {
  for (const { spans, replaced } of lines.toReversed()) {
    const span = spans.findLast((span) => pointsOf(span, window).length);
    const point = span && pointsOf(span, window).reduce((a, b) => (b[0] >= a[0] ? b : a));
    if (!span || !point) continue;
    const [repeats] = span.first[0] === span.last[0] ? partsOf(span, window) : [];
    return { ...(repeats ?? ofPoint(point)), replaced };
  }
  return undefined;
}

const SLACK = 0.01;

/** What is nearest to `x` in the window, on the latest line that reaches there. */
export function readingAt(lines: Line[], x: number, window: Range): Reading | undefined {
  const slack = SLACK * (window[1] - window[0]);
  const line = lines.findLast(
    ({ spans }) =>
      (spans[0]?.first[0] ?? 0) - slack <= x && x <= (spans.at(-1)?.last[0] ?? 0) + slack,
  );
  if (!line) return undefined;
  const found = nearest(
    line.spans.flatMap((span) => partsOf(span, window)),
    x,
  );
  return found && { ...found, replaced: line.replaced };
}

/** With every digit if it is `exact`. Without a dtype, it was worked out and not recorded. */
export function valueText({ low, high }: Reading, dtype?: string, exact = false): string {
  if (low < high) return format.between(low, high, dtype);
  if (!dtype) return format.number(low, exact ? 7 : 4);
  return exact || format.isWhole(dtype) ? format.exact(low, dtype) : format.number(low);
}

export function placeText({ from, to }: Interval, axis: AxisName): string {
  const [start, end] = [from, to].map((at) =>
    axis === "step" ? format.count(at) : format.clock(at, 2),
  );
  if (axis === "time") return start === end ? `at ${start}` : `from ${start} to ${end}`;
  return from === to ? `step ${start}` : `steps ${start} to ${end}`;
}

const spanning = (all: Interval[]): Interval => ({
  from: Math.min(...all.map(({ from }) => from)),
  to: Math.max(...all.map(({ to }) => to)),
});

/**
 * The place that the note under a chart names for its lines' readings, and what to write after a
 * reading that is from another.
 */
export function placesOf(found: (Interval | undefined)[], axis: AxisName, cursor?: number) {
  const all = found.filter((each) => !!each);
  const lead = cursor === undefined ? undefined : nearest(all, cursor);
  const wide = (each: Interval) => each.from < each.to;
  const shared = all.filter(
    (each) =>
      !lead ||
      samePlace(each, lead) ||
      (wide(each) && wide(lead) && each.from <= lead.to && lead.from <= each.to),
  );
  const place = shared.length ? spanning(shared) : undefined;
  const text = place && placeText(place, axis);
  return {
    place,
    text: place && !lead && wide(place) ? `last: ${text}` : text,
    aside: (each?: Interval) =>
      each && !shared.includes(each)
        ? `${axis === "step" ? "at " : ""}${placeText(each, axis)}`
        : undefined,
  };
}
