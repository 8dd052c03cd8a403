// The addresses of a run's views.

import type { Address, Changes } from "../address";
import type { Finding } from "../api";
import { leafId } from "../leaves";

export const runPage = (id: string) => `runs/${encodeURIComponent(id)}`;

/** What belongs to one leaf or one series of draws, and so does not follow to the next. */
const OWN = [
  "view",
  "leaf",
  "joint",
  "series",
  "element",
  "pair",
  "step",
  "versus",
  "axes",
  "index",
  "box",
  "offset",
  "order",
  "chains",
  "mark",
];

export const viewOf = (address: Address, changes: Changes = {}) =>
  address.with({ ...Object.fromEntries(OWN.map((name) => [name, null])), ...changes });

const STEPS_BEFORE = 50;

/** As an offset, the page of the table that holds the chosen element. */
export const AT_ELEMENT = "element";

/** The address's `mark` names the part that shows the evidence; in the table, the finding's kind. */
export function evidenceOf(
  address: Address,
  finding: Pick<Finding, "kind" | "shown_in" | "evidence"> &
    Partial<Pick<Finding, "series" | "partner">>,
): Address {
  const { kind, shown_in, evidence, partner, series } = finding;
  if (!evidence) return viewOf(address);
  const { folder, leaf, element, chain, step, until } = evidence;
  const clean = address.with({
    zoom: null,
    x: null,
    against: null,
    mean: null,
    only: null,
    crop: null,
    q: null,
    chain,
  });
  if (shown_in === "charts_by_time") {
    return viewOf(clean, { x: "time", series: folder, mark: "series" });
  }
  const id = leaf === null ? null : leafId(folder, leaf);
  if (kind === "bfmi") return viewOf(clean, { view: "sampler", series, mark: "energy" });
  if (shown_in === "layers") {
    return viewOf(clean, {
      view: "layers",
      series: folder,
      leaf: id,
      element,
      step,
      mark: "layer",
    });
  }
  if (shown_in !== "sampler") {
    if (!id) return viewOf(clean, { series: folder, mark: "series" });
    const log = shown_in === "logarithmic_leaf" ? [id] : address.list("log");
    // With the steps that led up to it, which a long tail of NaN would squeeze out of sight.
    const zoom = step === null ? null : [Math.min(step - 4, 0), step + Math.ceil(step / 10) + 4];
    return viewOf(clean, { view: "leaf", leaf: id, element, step, log, zoom, mark: "trace" });
  }
  const room = Math.max((until ?? 0) - (step ?? 0), STEPS_BEFORE);
  const zoom = step !== null && until !== null ? [Math.max(step - room, 0), until + room] : null;
  const inTable = id && until === null;
  const mark = kind === "divergences" || partner ? "pairs" : inTable ? kind : "trace";
  const pair = partner && [partner.leaf ?? 0, partner.element ?? 0];
  const offset = id && AT_ELEMENT;
  return viewOf(clean, {
    view: "sampler",
    series: folder,
    leaf: id,
    element,
    pair,
    zoom,
    offset,
    mark,
  });
}
