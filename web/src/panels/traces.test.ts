import { expect, test } from "vitest";
import { type Line, linesOf, pathOf, smoothed, spanAt } from "./traces";

const NONE = [Number.NaN, 0];
const point = (lap: number, x: number, y: number, attempt = 0, replaced = 0) =>
  Float64Array.of(0, attempt, lap, x, replaced, 0, 1, 0, y, x, y, x, y, x, y, x, y, ...NONE);

test("a span is drawn through its ends and extremes, in the order of their steps", () => {
  const span = Float64Array.of(0, 0, 0, 0, 0, 0, 4, 0, 12, 0, 2, 3, 4, 2, 1, 1, 5, ...NONE);
  expect(linesOf([point(0, 8, 7), span]).map(pathOf)).toEqual([
    { xs: [0, 1, 2, 3, 8], ys: [2, 5, 1, 4, 7] },
  ]);
});

test("the cursor reads the latest lap that has reached it", () => {
  const lines = linesOf([point(1, 0, 5), point(0, 0, 1), point(0, 9, 2)]);
  expect([0, 8, 20].map((x) => spanAt(lines, x, 0))).toEqual([
    [lines[1], 0],
    [lines[0], 1],
    undefined,
  ]);
});

test("the cursor reads a current row before one that was replaced, even of a later attempt", () => {
  const lines = linesOf([point(0, 4, 1), point(0, 5, 2, 1, 1), point(0, 6, 3, 2)]);
  expect(lines.map(({ attempt, replaced }) => [attempt, replaced])).toEqual([
    [1, true],
    [0, false],
    [2, false],
  ]);
  expect(spanAt(lines, 4, 1)?.[0].attempt).toBe(0);
});

test("smoothing starts at the first value in view, not at 0", () => {
  const [line] = linesOf([point(0, 0, 6), point(0, 1, 0)]);
  expect(smoothed(line as Line, 0.5).ys).toEqual([6, 2]);
  expect(smoothed(line as Line, 0.5, 1).ys).toEqual([Number.NaN, 0]);
});

test("between spans that adjoin, only their extremes are drawn", () => {
  const span = (x: number) =>
    Float64Array.of(0, 0, 0, x, 0, 0, 4, 0, 12, x, 2, x + 3, 4, x + 2, 1, x + 1, 5, ...NONE);
  expect(linesOf([span(0), span(4)]).map(pathOf)[0]?.ys).toEqual([2, 5, 1, 5, 1, 4]);
});
