import { expect, test } from "vitest";
import { readTags, writeTags } from "./tags";

test("any tags come back from their line", () => {
  const tags = ["plain", "a, b", '5" disk', '"quoted"', "two\nlines", "c:\\dir", "\u007f"];

  expect(readTags(writeTags(tags))).toEqual(tags);
});

test("a line may be typed carelessly", () => {
  expect(readTags(' a,, "b,c" ,"d, e f ,')).toEqual(["a", "b,c", '"d', "e f"]);
});
