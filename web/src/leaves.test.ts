import { expect, test } from "vitest";
import type { Leaf } from "./api";
import { entriesOf, imageAxes, type LeafKind, ravel, unravel } from "./leaves";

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

test.each([
  ["attention_weights", [3, 16, 16], undefined],
  ["block1/attn", [2, 1, 16, 16], undefined],
  ["grads/conv", [8, 8, 3], undefined],
  ["pointwise", [1, 1, 16, 32], undefined],
  ["batch", [8, 1, 28, 28], 1],
  ["samples", [3, 1, 28, 28], 1],
  ["val/reconstructions", [8, 28, 28], "grey"],
  ["attention_image", [3, 16, 16], 0],
  ["images (2)", [3, 3, 16, 16], 1],
])("the whole name decides what %s is", (fullName, shape, channel) => {
  const axes = imageAxes({ path: "", fullName, dtype: "float32", shape, original: null });
  expect(axes && (axes.channel ?? "grey")).toBe(channel);
});

test("elements are numbered as NumPy numbers them", () => {
  expect(unravel(17, [2, 3, 4])).toEqual([1, 1, 1]);
  expect(ravel([1, 2, 3], [2, 3, 4])).toBe(23);
});

test("a leaf's kind follows from its shape and its neighbours", () => {
  const kinds: [path: string, shape: number[], kind: LeafKind][] = [
    ["none", [0, 3], "empty"],
    ["loss", [1, 1], "scalar"],
    ["w/histogram", [8], "counts"],
    ["w/min", [], "scalar"],
    ["w/max", [], "scalar"],
    ["unbounded/histogram", [8], "vector"],
    ["row", [1, 9], "vector"],
    ["kernel", [8, 8, 3], "matrix"],
    ["photo", [1, 8, 8, 3], "image"],
    ["photos", [2, 8, 8, 3], "images"],
  ];
  const leaves = kinds.map(
    ([path, shape]): Leaf => ({ path, shape, dtype: "float32", original: null }),
  );
  const entries = entriesOf({ folder: "f", name: "f", leaves });
  expect(entries.map(({ path, shape, kind }) => [path, shape, kind])).toEqual(kinds);
});
