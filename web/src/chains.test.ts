import { expect, test } from "vitest";
import type { ChainRanges } from "./api";
import { chainsAround, countChains } from "./chains";

test("chains are paged by position, across gaps in their numbers", () => {
  const ranges: ChainRanges = [
    [0, 5],
    [100, 104],
  ];
  expect(countChains(ranges)).toBe(11);
  expect(chainsAround(ranges, 7)).toEqual([0, 1, 2, 3, 4, 5, 100, 101]);
  expect(chainsAround(ranges, 8)).toEqual([102, 103, 104]);
});
