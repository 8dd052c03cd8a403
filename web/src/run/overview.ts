// The order of a run's charts: its scalars, with its aim first, and then each series' tensors.

import { isInputs, type Section } from "../data/run";
import { type Entry, isScalar, naturally } from "../leaves";

/** One chart: a leaf, or the same scalar of several splits of the data. */
export interface Chart {
  name: string;
  /** The name and the leaf of each line. */
  members: [split: string, entry: Entry][];
}

const SPLITS = ["train", "training", "val", "valid", "validation", "dev", "eval", "test"];
const SPLIT = new RegExp(`(^|[/_.-])(${SPLITS.join("|")})($|[/_.-])`, "i");
/** Names that come first, in this order. */
const FOREMOST = [
  /(^|\/)loss$/i,
  /(^|[/_.-])(loss|objective|energy|elbo|nll|cost)(\/mean)?$/i,
  /loss/i,
  /^/,
];
/** What Optax's `reduce=True` records of a tensor, beside its histogram. */
const SUMMARIES = ["norm", "min", "max", "nonfinite"];

/** `val/loss`, `val_loss` and `loss/val` are all the split `val` of `loss`. */
export function splitOf(fullName: string): [split: string, rest: string] {
  const found = SPLIT.exec(fullName);
  if (!found) return ["", fullName];
  const [all, before = "", split = "", after] = found;
  const rest = [fullName.slice(0, found.index), fullName.slice(found.index + all.length)];
  return [split, rest.join(before && after ? before : "") || fullName];
}

/** Its scalars, but for those that sum up a tensor. */
function metricsOf({ entries }: Section): Entry[] {
  const summaries = new Set(
    entries.flatMap(({ bounds, path }) =>
      bounds ? SUMMARIES.map((name) => path.replace(/histogram$/, name)) : [],
    ),
  );
  return entries.filter((entry) => isScalar(entry) && !summaries.has(entry.path));
}

export const alone = (entry: Entry, name = entry.title): Chart => ({
  name,
  members: [["", entry]],
});

/** A sampler's series, a traced call's inputs and an earlier fit keep their scalars to themselves. */
export function overviewOf(
  sections: Section[],
  isOfSampler: (folder: string) => boolean,
  aim?: string | null,
) {
  const groups = new Map<string, Chart["members"]>();
  const crowd = new Map<Entry, number>();
  for (const section of sections) {
    const apart = section.superseded || isInputs(section) || isOfSampler(section.folder);
    const metrics = apart ? [] : metricsOf(section);
    for (const entry of metrics) {
      const [split, rest] = splitOf(entry.fullName);
      const taken = groups.get(rest)?.some(([other]) => other === split);
      const key = taken ? entry.id : rest;
      groups.set(key, [...(groups.get(key) ?? []), [split, entry]]);
      crowd.set(entry, metrics.length);
    }
  }
  const charts = [...groups].map(([name, members]): Chart => {
    const [[, only]] = members as [[string, Entry]];
    if (members.length === 1) return alone(only, only.fullName);
    const order = (split: string) => SPLITS.indexOf(split.toLowerCase());
    return { name, members: members.sort(([a], [b]) => order(a) - order(b)) };
  });
  const rank = ({ name, members }: Chart) =>
    members.some(([, entry]) => entry.fullName === aim)
      ? -1
      : FOREMOST.findIndex((pattern) => pattern.test(name));
  const size = ({ members }: Chart) => Math.min(...members.map(([, e]) => crowd.get(e) ?? 0));
  const series = ({ members }: Chart) => members[0]?.[1].series ?? "";
  const scalars = charts.sort(
    (a, b) => rank(a) - rank(b) || size(a) - size(b) || naturally(series(a), series(b)),
  );
  const rest = sections.flatMap((section) => {
    const entries = section.entries.filter((entry) => !crowd.has(entry));
    return entries.length || !section.entries.length ? [{ ...section, entries }] : [];
  });
  return { scalars, sections: rest };
}

const LONG_NAME = 28;

/** For a long name, the same without the folders that all the long ones begin with. */
export function shortener(names: string[]): (name: string) => string {
  const long = names.filter((name) => name.length > LONG_NAME).map((name) => name.split("/"));
  const [first = []] = long;
  const shared = first.findIndex((part, at) =>
    long.some((parts) => parts[at] !== part || at >= parts.length - 2),
  );
  return (name) =>
    name.length > LONG_NAME && long.length > 1 && shared > 0
      ? `…/${name.split("/").slice(shared).join("/")}`
      : name;
}
