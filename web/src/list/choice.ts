// From the address to a question about some runs.

import { Address, type Changes } from "../address";

export const ALL_BUT_THE_SEED = "*";
export const SETTING = "config.";

export const titleOf = (key: string) =>
  key.startsWith(SETTING) ? key.slice(SETTING.length) : key.replace(/\.last$/, "");

/** A route's address. Unlike `withQuery`, it repeats a field for each text of a list. */
export const asking = (route: string, fields: Changes) =>
  route + new Address().with(fields).fragment.replace("#", "?");

/** The search is the field `search` of the address. */
export const choiceOf = (address: Address, search: string) => ({
  query: address.text(search),
  status: address.text("status"),
  zone: -new Date().getTimezoneOffset(),
});

/** The comparison of some runs, with the order and the columns that the page has now. */
export const comparisonOf = (address: Address, runs: Changes) =>
  new Address().with({ ...runs, order: address.text("order"), column: address.list("column") });
