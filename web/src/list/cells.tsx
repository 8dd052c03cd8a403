// The headers and cells of settings and results, in the list and in the comparison.

import type { Cell, ListColumn, ResultSpread } from "../api";
import * as format from "../format";
import { SortHeader } from "../parts/controls";

/** The server sends a number as text, since a large integer would be rounded. */
export const figure = (text: string, digits = 4) =>
  /^-?\d+$/.test(text) ? text : format.number(Number(text), digits);

/** What a mean over so many runs hides. */
function spreadText({ low, high, undefined: nans, count }: ResultSpread, runs: number): string {
  const inSome = (some: number) => (some < runs ? `in ${some} of ${runs}` : "in all");
  if (nans || low === high) return inSome(nans || count);
  const digits = [3, 4, 6, 9].find((n) => figure(low, n) !== figure(high, n)) ?? 17;
  const ends = `${figure(low, digits)} to ${figure(high, digits)}`;
  return count < runs ? `${ends}, ${inSome(count)}` : ends;
}

export function Headers({ columns, order }: { columns: ListColumn[]; order: string }) {
  return (
    <>
      {columns.map(({ key, title, kind, falls }) => (
        <SortHeader
          key={key}
          name={key}
          text={title}
          class={kind === "result" ? "figure result" : "setting"}
          falls={falls}
          order={order}
          paged
        />
      ))}
    </>
  );
}

/** A sampler's diagnostics are estimates themselves, and more digits would be noise. */
const FIGURE_DIGITS = { "r_hat.last": 4, "ess.last": 2, "ess_per_gradient.last": 2 };

/** For each column of results, as many digits as tell its values apart, within reason. */
export function digitsFor(columns: ListColumn[], textsOf: (key: string) => (string | undefined)[]) {
  return new Map(
    columns.map(({ key, kind }) => {
      if (key in FIGURE_DIGITS) return [key, FIGURE_DIGITS[key as keyof typeof FIGURE_DIGITS]];
      const texts = [...new Set(kind === "result" ? textsOf(key) : [])].flatMap((t) => t ?? []);
      const apart = (digits: number) =>
        new Set(texts.map((text) => figure(text, digits))).size === texts.length;
      return [key, [4, 5, 6].find(apart) ?? 7];
    }),
  );
}

interface Props {
  column: ListColumn;
  cell?: Cell;
  spread?: ResultSpread;
  /** How many runs the row stands for. */
  runs?: number;
  digits?: number;
}

export function Value({ column, cell, spread, runs = 1, digits }: Props) {
  const { kind, title } = column;
  const text = spread?.mean ?? cell?.text;
  const place = { class: kind === "result" ? "figure result" : "setting", "data-title": title };
  if (text === undefined) {
    return (
      <td {...place} class={`${place.class} quiet lacking`}>
        –
      </td>
    );
  }
  if (kind === "setting") {
    return (
      <td {...place} title={cell?.whole ?? undefined}>
        <bdi>{text}</bdi>
      </td>
    );
  }
  return (
    <td {...place} title={text}>
      <span class={Number.isFinite(Number(text)) ? "mean" : "mean bad"}>
        {figure(text, digits)}
      </span>{" "}
      {spread && <span class="quiet range">{runs > 1 && spreadText(spread, runs)}</span>}
    </td>
  );
}
