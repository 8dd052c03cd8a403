import { expect, test } from "vitest";
import type { Head } from "../api";
import { Cells } from "./cells";

const head: Head = {
  panel: 0,
  kind: "histogram",
  width: 1,
  skips: false,
  repeats: 1,
  rows: 0,
  reset: false,
  stride: 3,
  loading: false,
};
const update = (cells: number[], reset = false) => ({
  head: { ...head, reset },
  cells: Float64Array.from(cells),
});

test("a cell replaces the one with its key, and a reset replaces all", () => {
  const cells = new Cells();
  cells.apply(update([0, 0, 1.5, 1, 1, 2.5]));
  cells.apply(update([1, 1, 9]));
  expect(cells.all().map((cell) => cell[2])).toEqual([1.5, 9]);
  cells.apply(update([4, 4, 7], true));
  expect(cells.all().map((cell) => cell[2])).toEqual([7]);
});
