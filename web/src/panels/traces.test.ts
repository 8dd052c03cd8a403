import { expect, test } from "vitest";
import type { Range } from "../api";
import { lastReading, placesOf, readingAt } from "./readings";
import { linesOf, pathOf } from "./traces";

const NONE = [Number.NaN, 0];
const ALL: Range = [0, 20];
const point = (x: number, y: number, attempt = 0, replaced = 0) =>
  Float64Array.of(0, attempt, x, replaced, 0, 1, 0, y, x, y, x, y, x, y, x, y, ...NONE);
/** The values 2, 5, 1 and 4, from step `x` on. */
const span = (x: number) =>
  Float64Array.of(0, 0, x, 0, 0, 4, 0, 12, x, 2, x + 3, 4, x + 2, 1, x + 1, 5, ...NONE);

test("a span is drawn through its ends and extremes, in the order of their steps", () => {
  expect(linesOf([point(8, 7), span(0)]).map(pathOf)).toEqual([
    { xs: [0, 1, 2, 3, 8], ys: [2, 5, 1, 4, 7] },
  ]);
});

test("between spans that adjoin, only their extremes are drawn", () => {
  expect(linesOf([span(0), span(4)]).map(pathOf)[0]?.ys).toEqual([2, 5, 1, 5, 1, 4]);
});

test("the cursor reads the latest attempt that has reached it, at the step of its row", () => {
  const lines = linesOf([point(0, 5, 1), point(0, 1), point(9, 2)]);
  expect([0, 8, 20].map((x) => readingAt(lines, x, ALL))).toMatchObject([
    { from: 0, low: 5 },
    { from: 9, low: 2 },
    undefined,
  ]);
});

test("the cursor reads a current row before one that was replaced, even of a later attempt", () => {
  const lines = linesOf([point(4, 1), point(5, 2, 1, 1), point(6, 3, 2)]);
  expect(lines.map(({ attempt, replaced }) => [attempt, replaced])).toEqual([
    [1, true],
    [0, false],
    [2, false],
  ]);
  expect(readingAt(lines, 4, [0, 100])).toMatchObject({ low: 1, replaced: false });
});

test("of a span that reaches out of the zoom, only the rows inside are read", () => {
  const lines = linesOf([span(0), span(4), point(19, 7)]);
  expect(readingAt(lines, 1, [0, 5])).toMatchObject({ from: 0, to: 3, low: 1, high: 5 });
  expect(readingAt(lines, 5, [0, 5])).toMatchObject({ from: 5, to: 5, low: 5 });
  expect(lastReading(lines, [0, 6])).toMatchObject({ from: 6, low: 1 });
  expect(lastReading(lines, [8, 18])).toBeUndefined();
});

test("a line that has no row under the cursor says where its value is from", () => {
  const readings = [10, 0].map((at) => ({ from: at, to: at }));
  const { text, aside } = placesOf(readings, "step", 9);
  expect([text, ...readings.map(aside)]).toEqual(["step 10", undefined, "at step 0"]);
  expect(placesOf(readings, "step").text).toBe("last: steps 0 to 10");
});

test("a step with repeats is drawn and read from the least to the greatest", () => {
  const repeats = Float64Array.of(0, 0, 3, 0, 0, 3, 0, 9, 3, 2, 3, 2, 3, 1, 3, 6, ...NONE);
  expect(lastReading(linesOf([repeats]), ALL)).toMatchObject({ from: 3, to: 3, low: 1, high: 6 });
  expect(linesOf([repeats]).map(pathOf)[0]?.ys).toEqual([3, 1, 6, 3]);
});
