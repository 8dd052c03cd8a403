// Another scalar as the x axis. The zoom and the cursor stay in steps; only the drawing moves.

import type { Range, Trace } from "../api";
import { chainAt, countChains } from "../chains";
import type { Entry } from "../leaves";
import type { Feed } from "../live/feed";
import type { Topic } from "../live/following";
import { extent } from "../plot/axes";
import type { Point } from "../plot/Plot";
import type { Path } from "../plot/strokes";
import { axisScalars, sectionsKey, sectionsOf } from "../run/context";
import type { Line } from "./traces";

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

/** From a step to its place on the axis, or NaN if it has none. */
export type Placing = (step: number) => number;

/** Between two rows of the scalar, the place is on the straight line from one to the other. */
export function placingBy(lines: Line[]): Placing {
  const points = lines
    .flatMap(({ spans }) => spans.flatMap(({ first, low, high, last }) => [first, low, high, last]))
    .sort((a, b) => a[0] - b[0]);
  return (step) => {
    let [low, high] = [0, points.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      if ((points[middle] as Point)[0] < step) low = middle + 1;
      else high = middle;
    }
    const [before, after] = [points[low - 1], points[low]];
    if (after?.[0] === step) return after[1];
    if (!before || !after) return Number.NaN;
    return before[1] + ((after[1] - before[1]) * (step - before[0])) / (after[0] - before[0]);
  };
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
