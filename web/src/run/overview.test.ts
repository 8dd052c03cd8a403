import { expect, test } from "vitest";
import { errorsOf } from "../data/run";
import { entriesOf } from "../leaves";
import { overviewOf, shortener, splitOf } from "./overview";

function section(name: string, shapes: Record<string, number[]> = { "": [] }) {
  const leaves = Object.entries(shapes).map(([path, shape]) => ({
    ...{ path, shape },
    ...{ dtype: "float32" as const, original: null, weak: false },
  }));
  return {
    folder: name,
    name,
    superseded: false,
    entries: entriesOf({ folder: name, name, leaves }),
  };
}

test("a split is found wherever it stands in a name, and only as a whole word", () => {
  const names = ["val/loss", "val_loss", "loss/val", "m/test_top1", "value", "latest", "train"];
  expect(names.map(splitOf)).toEqual([
    ...Array(3).fill(["val", "loss"]),
    ["test", "m/top1"],
    ["", "value"],
    ["", "latest"],
    ["train", "train"],
  ]);
});

test("what the run aims at comes before its loss", () => {
  const sections = [section("loss"), section("eval", { gap: [] })];
  const { scalars } = overviewOf(sections, () => false, "eval/gap");
  expect(scalars.map(({ name }) => name)).toEqual(["eval/gap", "loss"]);
});

test("the loss comes first, with its splits on one chart, and tensors keep their summaries", () => {
  const { scalars, sections } = overviewOf(
    [
      section("confusion", { "": [3, 3] }),
      section("grads", { "w/histogram": [8], "w/min": [], "w/max": [], "w/norm": [] }),
      section("lr"),
      section("nan/inputs", { i: [] }),
      section("posterior", { mu: [] }),
      section("val", { acc: [], loss: [] }),
      section("train", { loss: [] }),
    ],
    (folder) => folder === "posterior",
  );
  expect(scalars.map(({ name, members }) => [name, ...members.map(([split]) => split)])).toEqual([
    ["loss", "train", "val"],
    ["lr", ""],
    ["val/acc", ""],
  ]);
  expect(sections.map(({ name, entries }) => [name, entries.length])).toEqual([
    ["confusion", 1],
    ["grads", 4],
    ["nan/inputs", 1],
    ["posterior", 1],
  ]);
});

test("a mean has the error that stands beside it", () => {
  const { entries } = section("E", { mean: [], error_of_mean: [], variance: [] });
  expect([...errorsOf(entries)].map(([id, error]) => [id, error.id])).toEqual([["E:0", "E:1"]]);
});

test("long names lose only the folders that they share", () => {
  const names = [0, 1].map((i) => `Transformer/encoderblock_${i}/MlpBlock/Dense_0/kernel`);
  expect([...names, "head/bias"].map(shortener([...names, "head/bias"]))).toEqual([
    "…/encoderblock_0/MlpBlock/Dense_0/kernel",
    "…/encoderblock_1/MlpBlock/Dense_0/kernel",
    "head/bias",
  ]);
});
