import { expect, test } from "vitest";
import { points, traces } from "./traces";

const cell = (...fields: number[]) => Float64Array.from(fields);

test("cells become one line for each chain, in the order of their steps", () => {
  const lines = traces([
    cell(1, 0, 0, 0, 0, 7, 7, 7, 1, 0),
    cell(0, 0, 2, 8, 8, Number.NaN, Number.NaN, Number.NaN, 1, 1),
    cell(0, 0, 0, 0, 3, 1, 5, 1, 4, 0),
  ]);
  expect(lines.map(points)).toEqual([
    [
      [0, 3, 8],
      [5, 1, null],
    ],
    [[0], [7]],
  ]);
});
