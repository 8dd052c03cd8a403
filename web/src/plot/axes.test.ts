import { expect, test } from "vitest";
import type { Range } from "../api";
import { type Axis, padded, scaleOf, ticksOf } from "./axes";

const labels = (axis: Axis) => ticksOf(axis, 3).map((tick) => tick.label);

test("labels tell neighbouring ticks apart, however deep the zoom", () => {
  expect(labels({ range: [0, 1e7], kind: "whole" })).toEqual(["0", "5M", "10M"]);
  expect(labels({ range: [5e6, 5e6 + 1], kind: "whole" })).toEqual(["5,000,000", "5,000,001"]);
  expect(labels({ range: [1, 1.0001] })).toEqual(["1", "1.00005", "1.0001"]);
  expect(labels({ range: [0, 7200], kind: "time" })).toEqual([
    "0 s",
    "30:00",
    "1:00:00",
    "1:30:00",
    "2:00:00",
  ]);
});

test.each<Range>([
  [0, 0],
  [5e-324, 1e-310],
  [1, 1 + 2e-16],
  [1e-300, 1e307],
])("values from %d to %d have a place on either scale", (low, high) => {
  for (const kind of low > 0 ? (["value", "log"] as const) : (["value"] as const)) {
    const axis = { range: padded([low, high], kind === "log"), kind };
    for (const at of [low, high, ...ticksOf(axis, 5).map((tick) => tick.at)]) {
      expect(Math.abs(scaleOf(axis, [-1, 1])(at))).toBeLessThanOrEqual(1);
    }
  }
});
