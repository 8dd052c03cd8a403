import { expect, test } from "vitest";
import type { Point } from "../plot/Plot";
import { placingBy } from "./placing";

/** A line with `rows` of these points in each span. */
function placing(points: Point[], name = "", rows = 1) {
  const spans = Array.from({ length: Math.ceil(points.length / rows) }, (_, at) => {
    const own = points.slice(at * rows, (at + 1) * rows);
    const [first, last] = [own[0], own.at(-1)] as [Point, Point];
    const high = own.find(([, value]) => value === last[1]) as Point;
    return { first, last, low: first, high };
  });
  return placingBy([{ spans }], name);
}

const recorded = (count: number, point: (at: number) => Point) =>
  Array.from({ length: count }, (_, at) => point(at));
const withEachStep = (count: number) => recorded(count, (step) => [step, Math.floor(step / 100)]);

test.each([
  ["with each step", placing(withEachStep(300))],
  ["with each step, in coarse bins", placing(withEachStep(300), "", 64)],
  ["while the last is under way", placing(withEachStep(220))],
  ["while the first is its only one", placing(withEachStep(100))],
  ["at each start", placing(recorded(3, (epoch) => [100 * epoch, epoch]))],
  ["at each end", placing(recorded(3, (epoch) => [100 * (epoch + 1), epoch]))],
  ["at the first end", placing([[100, 0]])],
  ["at each end, from 1", placing(recorded(3, (epoch) => [100 * (epoch + 1), epoch + 1]))],
  [
    "at every other end",
    placing(
      recorded(2, (at) => [200 * (at + 1), 2 * at + 1]),
      "epoch",
    ),
  ],
  ["as a fraction", placing(recorded(5, (at) => [50 * (at + 1), (at + 1) / 2]))],
])("an epoch of 100 steps is spread out if it is recorded %s", (_, place) => {
  expect([0, 50, 100, 250, 300].map(place)).toEqual([0, 0.5, 1, 2.5, 3]);
});

test("a last epoch that is longer than the others stays within itself", () => {
  expect(placing(recorded(400, (step) => [step, +(step >= 100)]))(250)).toBe(1.5);
});

test("a scalar that is no counter keeps its plateaus", () => {
  const batch = placing(
    recorded(300, (step) => [step, 32 << Math.floor(step / 100)]),
    "batch",
  );
  expect([0, 50, 150, 300].map(batch)).toEqual([32, 32, 64, 128]);
});

test("a scalar that falls places the steps between its rows, and none beyond them", () => {
  const place = placing(recorded(2, (at) => [10 * at, 200 - 100 * at]));
  expect([0, 5, 10, 11].map(place)).toEqual([200, 150, 100, Number.NaN]);
});
