import { expect, test } from "vitest";
import type { Leaf } from "./api";
import { imageAxes, ravel, unravel } from "./leaves";

const channelOf = (shape: number[], path = "x", dtype: Leaf["dtype"] = "float32") => {
  const axes = imageAxes({ path, dtype, shape, original: null });
  return axes && (axes.channel ?? "grey");
};

test("images are told from kernels and matrices", () => {
  const images = [
    channelOf([32, 32, 3]),
    channelOf([16, 3, 32, 32]),
    channelOf([28, 28], "x", "uint8"),
  ];
  const others = [
    channelOf([3, 3, 16, 32]),
    channelOf([3, 16, 32], "conv/kernel"),
    channelOf([28, 28]),
  ];
  expect(images).toEqual([2, 1, "grey"]);
  expect(others).toEqual([undefined, undefined, undefined]);
});

test("elements are numbered as NumPy numbers them", () => {
  expect(unravel(17, [2, 3, 4])).toEqual([1, 1, 1]);
  expect(ravel([1, 2, 3], [2, 3, 4])).toBe(23);
});
