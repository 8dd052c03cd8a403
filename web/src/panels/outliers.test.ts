import { expect, test } from "vitest";
import { rangeOf } from "./outliers";

const SOUND = [
  [2, 0.5],
  [2, 3, 1],
];
const compared = { whole: false, compared: true };

test.each([
  ["rises far", "val/loss", [2, 900], [0.5, 3], 1],
  ["is huge once and then NaN", "loss", [1e10, Number.NaN], [0.5, 3], 1],
  ["is only on another level", "loss", [50, 51], [0.5, 51], 0],
  ["may be the best", "reward", [2, 900], [0.5, 900], 0],
])("the axis of a comparison, with a line that %s", (_, name, line, y, outliers) => {
  expect(rangeOf(name, [...SOUND, line], compared)).toEqual({ y, outliers });
});

test("the chains of one run are all spanned, and compared runs when that is asked for", () => {
  const lines = [...SOUND, [2, 900]];
  expect(rangeOf("loss", lines, { whole: false })).toEqual({ y: [0.5, 900], outliers: 0 });
  expect(rangeOf("loss", lines, { ...compared, whole: true }).y).toEqual([0.5, 900]);
});
