// From the address to a question about some runs.

import { Address, type Changes } from "../address";
import type { RunChoice } from "../data/source";
import { runPage } from "../run/views";

export const ALL_BUT_THE_SEED = "*";
const SETTING = "config.";

export const titleOf = (key: string) =>
  key.startsWith(SETTING) ? key.slice(SETTING.length) : key.replace(/\.last$/, "");

/** The page of a run, or of a lane, whose key is `id/chain`. */
export function pageOf(key: string): string {
  const [id = "", chain] = key.split("/");
  return runPage(id) + (chain ? `#chain=${chain}` : "");
}

export const nounOf = (keys: string[]) => (keys.every((key) => key.includes("/")) ? "lane" : "run");

/** The search is the field `search` of the address. */
export const choiceOf = (address: Address, search: string): RunChoice => ({
  query: address.text(search),
  status: address.text("status"),
  zone: -new Date().getTimezoneOffset(),
  by_chain: !!address.text("lanes") || undefined,
});

/** The comparison of some runs, with the order and the columns that the page has now. */
export const comparisonOf = (address: Address, runs: Changes) =>
  new Address().with({ ...runs, order: address.text("order"), column: address.list("column") });
