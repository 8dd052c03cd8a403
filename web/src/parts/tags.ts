// Tags as one line of text. Commas part them, so a tag that has one is in quotes, as in JSON.

const TAG = /\s*("(?:[^"\\\t]|\\["\\/bfnrt]|\\u[\da-f]{4})*")\s*(?:,|$)|([^,]+)/gu;

export const writeTags = (tags: string[]) =>
  tags.map((tag) => (/[,"\p{Cc}]|^\s|\s$/u.test(tag) ? JSON.stringify(tag) : tag)).join(", ");

export const readTags = (text: string): string[] =>
  [...text.matchAll(TAG)].flatMap(
    ([, quoted, bare]) => (quoted ? JSON.parse(quoted) : bare?.trim()) || [],
  );

/** A search that finds the runs with this tag. */
export function tagSearch(tag: string): string {
  if (/^[\w./-]+$/.test(tag)) return `tag=${tag}`;
  return tag.includes('"') ? `tag='${tag}'` : `tag="${tag}"`;
}
