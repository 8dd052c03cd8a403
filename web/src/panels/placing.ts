// Where a step lies on an axis that is another scalar, such as `tokens` or `epoch`.
//
// Between two rows of the scalar, a step lies on the straight line from one to the other. A scalar
// that never falls goes on beyond its ends at the same pace, so that every row has a place.
//
// A counter such as `epoch` says which epoch a step is in, and not how far into it. So epoch 3 is
// spread from 3 to 4, whether it was recorded with every step, at its start, or at its end.

import type { Point } from "../plot/Plot";

type Span = Record<"first" | "low" | "high" | "last", Point>;

/** From a step to its place on the axis, or NaN if it has none. */
export type Placing = (step: number) => number;

export function placingBy(lines: { spans: Span[] }[], name = ""): Placing {
  const spans = lines.flatMap(({ spans }) => spans).sort((a, b) => a.first[0] - b.first[0]);
  const points = spans
    .flatMap(({ first, low, high, last }) => [first, low, high, last])
    .sort((a, b) => a[0] - b[0] || a[1] - b[1]);
  const rises = points.every(([, value], at) => value >= (points[at - 1]?.[1] ?? value));
  if (!rises || !points.length) return (step) => between(points, step);

  const counts =
    points.every(([, value]) => Number.isInteger(value)) &&
    (/epoch/i.test(name) ||
      spans.every((span, at) => span.first[1] - (spans[at - 1] ?? span).last[1] <= 1));
  const knots = counts ? counterKnots(points) : firstsOf(points, 0);
  const shift = counts && Math.round(along(knots, 0)) === -1 ? 1 : 0;
  return (step) => along(knots, step) + shift;
}

/** The first point of each step, or of each value. */
const firstsOf = (points: Point[], field: 0 | 1) =>
  points.filter((point, at) => point[field] !== points[at - 1]?.[field]);

/** Where the counter takes each value. */
function counterKnots(points: Point[]): Point[] {
  const knots = firstsOf(firstsOf(points, 1), 0);
  const [[start, value], [end]] = [knots.at(-1), points.at(-1)] as [Point, Point];
  // A lone row is from the end of the first epoch.
  if (knots.length === 1 && start === end) return start > 0 ? [[0, value - 1], ...knots] : knots;
  // The last epoch is taken to be as long as the one before, unless it is longer already.
  const isLonger = knots.length === 1 || along(knots, end) > value + 1;
  return isLonger ? [...knots, [end + 1, value + 1]] : knots;
}

function onLine([x0, y0]: Point, [x1, y1]: Point, step: number): number {
  return step === x1 ? y1 : y0 + ((y1 - y0) * (step - x0)) / (x1 - x0);
}

/** The place of the first point at or after the step. */
function search(points: Point[], step: number): number {
  let [low, high] = [0, points.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if ((points[middle] as Point)[0] < step) low = middle + 1;
    else high = middle;
  }
  return low;
}

function between(points: Point[], step: number): number {
  const at = search(points, step);
  const [before, after] = [points[at - 1], points[at]];
  if (after?.[0] === step) return after[1];
  return before && after ? onLine(before, after, step) : Number.NaN;
}

/** Also beyond the ends. The knots' steps must differ. */
function along(knots: Point[], step: number): number {
  const at = Math.min(Math.max(search(knots, step), 1), knots.length - 1);
  const [before, after] = [knots[at - 1], knots[at] as Point];
  return before ? onLine(before, after, step) : after[1];
}
