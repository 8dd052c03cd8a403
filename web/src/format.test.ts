import { expect, test } from "vitest";
import * as format from "./format";

test("numbers are short, and never hide that they are not finite", () => {
  const values = [0, 1200, 0.123456, 1e-7, 1.25e-5, 1e20, Number.NaN, -1 / 0];
  const shown = ["0", "1200", "0.1235", "1e-7", "1.25e-5", "1e20", "NaN", "-inf"];
  expect(values.map((value) => format.number(value))).toEqual(shown);
});

test("a rounded number is not padded with zeros", () => {
  expect(format.number(-113_287.4)).toBe("-113287");
});

test("durations and rates use the unit that suits them", () => {
  expect([59.6, 3725, 90_000].map(format.duration)).toEqual(["1 min 0 s", "1 h 2 min", "1 d 1 h"]);
  expect([0.25, 12.34, 12_345].map(format.rate)).toEqual(["4.0 s/it", "12.3 it/s", "12,345 it/s"]);
});

test("a leaf's type is the one in the user's program", () => {
  const leaf = { path: "", dtype: "uint32" as const, shape: [3, 2] };
  expect(format.leafType({ ...leaf, original: null })).toBe("uint32[3,2]");
  expect(format.leafType({ ...leaf, original: "key<fry>" })).toBe("key<fry>[3]");
});

test("an estimate has the digits that its error leaves", () => {
  const cases = [
    [365.24221, 2.1e-5, "365.242210"],
    [4.3712, 0.05, "4.371"],
    [-0.0012, 0.16, "-0.00"],
    [12345.6, 300, "12346"],
    [1.23456e-7, 1e-10, "1.2346e-7"],
    [2.5, null, "2.5"],
  ] as const;
  for (const [value, error, text] of cases) expect(format.estimate(value, error)).toBe(text);
});
