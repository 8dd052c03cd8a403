// The Source that a report is: the answers that monitor_server/dashboard/report put in its file.

import type { Estimate, Head, Media, Plots, Points, Table } from "../api";
import { hasWords, naturally, wordsOf } from "../leaves";
import { inflate } from "./inflate";
import {
  type Answer,
  type FeedView,
  LeftOut,
  type Params,
  type QueryName,
  type Source,
} from "./source";

type Fields = Record<string, unknown>;

interface Entry {
  name: string;
  /** What was asked, with the defaults filled in, and which of its fields are not those. */
  given?: Fields;
  required?: string[];
  answer: unknown;
  bytes: Uint8Array;
}

const LEFT_OUT = "This is not in the report. The run's own page has it.";
/** A report has one picture of the whole, which the chart then crops. */
const FREE = ["run", "bins", "cells", "window", "start", "end", "large"];

async function entriesOf(base64: string): Promise<Entry[]> {
  const data = await inflate(base64);
  const entries: Entry[] = [];
  for (let at = 0; at < data.byteLength; ) {
    const header = new DataView(data, at, 8);
    const [text, bytes] = [header.getUint32(0, true), header.getUint32(4, true)];
    const entry = JSON.parse(new TextDecoder().decode(new Uint8Array(data, at + 8, text)));
    entries.push({ ...entry, bytes: new Uint8Array(data, at + 8 + text, bytes) });
    at += 8 + text + bytes;
  }
  return entries;
}

/** The file has the first byte of every number, field after field, then the second, and so on. */
function cellsOf(bytes: Uint8Array, stride: number): Float64Array {
  const [whole, numbers] = [new Uint8Array(bytes.length), bytes.length / 8];
  const cells = numbers / stride;
  bytes.forEach((byte, at) => {
    const number = at % numbers;
    const place = (number % cells) * stride + Math.floor(number / cells);
    whole[8 * place + Math.floor(at / numbers)] = byte;
  });
  return new Float64Array(whole.buffer);
}

function fits({ given = {}, required = [] }: Entry, asked: Fields): boolean {
  const isOrigin = (name: string, value: unknown) =>
    name === "index" && (value as number[]).every((at) => !at);
  const said = Object.entries(asked).filter(
    ([name, value]) => value != null && !FREE.includes(name) && !isOrigin(name, value),
  );
  return (
    said.every(([name, value]) => JSON.stringify(value) === JSON.stringify(given[name])) &&
    required.every((name) => FREE.includes(name) || asked[name] != null)
  );
}

function pageOf(table: Table, asked: Params<"estimates">): Table {
  const { order = "", query = "", leaf, element = 0 } = asked;
  const words = wordsOf(query);
  const found = table.estimates.filter(({ name }) => hasWords(name, words));
  const [key, sign] = [order.replace(/^-/, "") as keyof Estimate, order.startsWith("-") ? -1 : 1];
  if (order) {
    found.sort(({ [key]: a }, { [key]: b }) => {
      if (a === null || b === null) return +(a === null) - +(b === null);
      return sign * (typeof a === "string" ? naturally(a, b as string) : a - (b as number));
    });
  }
  const held = found.findIndex((each) => each.leaf === leaf && each.element === element);
  const offset = held < 0 ? (asked.offset ?? 0) : held - (held % table.page);
  const count = table.estimates.length;
  const isPart = count > 0 && count < table.elements;
  if (isPart && (order || words.length || offset >= count)) {
    throw new LeftOut(`The report has only the first ${count} elements, in this order.`);
  }
  const estimates = found.slice(offset, offset + table.page);
  return { ...table, estimates, offset, matches: isPart ? table.elements : found.length };
}

/** The draws that both have. */
function paired(across: Points, up: Points): Points {
  const heights = new Map(up.x.map((y, i) => [`${up.chain[i]} ${up.step[i]}`, y]));
  const y = across.x.map((_, i) => heights.get(`${across.chain[i]} ${across.step[i]}`));
  const both = <T>(values: T[]) => values.filter((_, i) => y[i] !== undefined) as number[];
  return { x: both(across.x), y: both(y), chain: both(across.chain), step: both(across.step) };
}

export async function openReport(base64: string): Promise<{ source: Source; view: FeedView }> {
  const entries = await entriesOf(base64);
  const byLeaf = new Map<string, Entry[]>();
  const keyOf = (name: string, { folder, leaf }: Fields) => [name, folder, leaf].join();
  const about = (name: string, asked: Fields) => byLeaf.get(keyOf(name, asked)) ?? [];
  for (const entry of entries) {
    const { name, given = {} } = entry;
    byLeaf.set(keyOf(name, given), [...about(name, given), entry]);
  }
  const find = (name: string, asked: object) =>
    about(name, asked as Fields).find((entry) => fits(entry, asked as Fields));
  function answer<T>(name: string, asked: object): T {
    const found = find(name, asked);
    if (!found) throw new LeftOut(LEFT_OUT);
    return found.answer as T;
  }

  /** Those that are put together from the answers to other queries. */
  const composed: { [Name in QueryName]?: (asked: Params<Name>) => Answer<Name> } = {
    media({ step = Number.POSITIVE_INFINITY, ...asked }) {
      const newest = answer<Media>("media", asked);
      // Newest first. The slider reaches back only as far as these do.
      const held = about("media", asked).map(({ answer }) => answer as Media);
      const first = (held.at(-1) ?? newest).step;
      const found = held.find((each) => each.step <= Math.max(step, first)) ?? newest;
      return { ...found, first, previous: Math.max(found.previous, first) };
    },
    rights: () => ({ write: false }),
    estimates(asked) {
      const { folder, warmup, all_chains, lane } = asked;
      return pageOf(answer("estimates", { folder, warmup, all_chains, lane }), asked);
    },
    plots({ other_leaf, other_element, first_chain, ...asked }) {
      const x = answer<Plots>("plots", asked);
      const y = answer<Plots>("plots", { ...asked, leaf: other_leaf, element: other_element });
      return { ...x, pair: paired(x.pair, y.pair), divergent: paired(x.divergent, y.divergent) };
    },
  };

  const view: FeedView = { ...answer<FeedView>("feed", {}), connection: "open" };
  const source: Source = {
    follow: (runId) => ({
      ...{ runId, view, close() {} },
      subscribe({ subject, onUpdate, onFailure }) {
        const found = find("subject", subject);
        const head = found?.answer as Head;
        if (found) onUpdate({ head, cells: cellsOf(found.bytes, head.stride) });
        else onFailure(LEFT_OUT);
        return () => {};
      },
    }),
    query: async (name, asked) => composed[name]?.(asked) ?? answer(name, asked),
    isAlive: async () => true,
    leafFile: () => "",
  };
  return { source, view };
}
