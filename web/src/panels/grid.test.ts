import { expect, test } from "vitest";
import type { Head } from "../live/cells";
import { grid, pixels, RAMP } from "./grid";

const head: Head = { panel: 0, kind: "vector", rows: 2, reset: true, stride: 4, width: 1 };
const map = grid(head, [Float64Array.of(2, 2, 5, Number.NaN), Float64Array.of(0, 0, 1, 3)]);

test("a vector's rows fill the columns up to the next row", () => {
  expect(map.steps).toEqual([0, 0, 2, 2]);
  expect([...map.values]).toEqual([1, 1, 5, 5, 3, 3, Number.NaN, Number.NaN]);
});

test("the colours span the finite values, and the others are red", () => {
  const colour = (i: number) => [...pixels(map).subarray(4 * i, 4 * i + 3)];
  expect([0, 4, 2, 6].map(colour)).toEqual([RAMP[0], RAMP[2], RAMP[4], [255, 59, 48]]);
});
