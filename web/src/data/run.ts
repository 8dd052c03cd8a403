// A run as the page sees it: its series in order, their leaves, and their chains.

import { useMemo } from "preact/hooks";
import type { ChainRanges, Description, RunState, SeriesRole } from "../api";
import { chainAt, chainsAround, countChains, positionOf } from "../chains";
import { type Entry, entriesOf, isScalar, naturally } from "../leaves";
import type { Feed, FeedView } from "./source";

/** One series, with its leaves. */
export interface Section {
  folder: string;
  /** Its series' name, with what tells it from any siblings. */
  name: string;
  superseded: boolean;
  entries: Entry[];
}

/** A series' current state, and which of its chains the page shows. */
export interface SeriesView {
  name: string;
  role: SeriesRole["role"];
  description: Pick<Description, "draws" | "warmup">;
  /** As stored. If it `isCut`, some are no longer current. */
  rows: number;
  isCut: boolean;
  warmupApart: boolean;
  /** The chains that have current rows. */
  ranges: ChainRanges;
  count: number;
  /** A line chart shows all of these, and other views only `chain`. */
  chains: number[];
  chain: number;
  /** Such as `chain 2`, or `lr=0.01 seed=0` in a sweep. */
  chainName: string;
}

export interface Run {
  feed: Feed;
  state: RunState;
  sections: Section[];
  entries: Entry[];
  /** By the id of a scalar, the one that holds its error. */
  errors: Map<string, Entry>;
  /** The full name of the scalar that it aims at. */
  aim: string | null;
  series(folder: string): SeriesView;
}

const ERROR = "error_of_mean";

/** For each scalar `N` or `N/mean`, by its id, the scalar `N/error_of_mean`. */
export function errorsOf(entries: Entry[]): Map<string, Entry> {
  const scalars = entries.filter(isScalar);
  const errors = new Map(
    scalars.filter(({ fullName }) => fullName.endsWith(`/${ERROR}`)).map((e) => [e.fullName, e]),
  );
  return new Map(
    scalars.flatMap(({ id, fullName }) => {
      const error = errors.get(`${fullName.replace(/\/mean$/, "")}/${ERROR}`);
      return error ? [[id, error]] : [];
    }),
  );
}

/** What `trace_nans` keeps of the call that went wrong. */
export const isInputs = ({ name }: Section) => name.endsWith("/inputs");

const supersededIn = ({ roles }: FeedView) =>
  roles?.series.flatMap(({ folder, superseded }) => (superseded ? folder : [])) ?? [];

/** A key for memos, which changes whenever a run's sections do. */
export const sectionsKey = (view: FeedView) =>
  `${view.layouts.length} ${supersededIn(view)} ${view.roles?.series.map((each) => each.labels?.digest).join("")}`;

/** A lone scalar, such as a loss, is what one looks at first, and an earlier fit last. */
export function sectionsOf(view: FeedView): Section[] {
  const old = new Set(supersededIn(view));
  const labels = new Map(view.roles?.series.map((each) => [each.folder, each.labels]));
  const counts = new Map<string, number>();
  const lone = ({ entries }: Section) => +(entries.length === 1 && entries.every(isScalar));
  const galleries = new Set<string>();
  return view.layouts
    .filter(({ folder, name, leaves }) => {
      // Pictures of another size are stored as a sibling, and shown by the first one's panel.
      if (!leaves.length || !leaves.every(({ kind }) => kind)) return true;
      const key = JSON.stringify([old.has(folder), name, leaves.map((x) => [x.path, x.kind])]);
      return !galleries.has(key) && galleries.add(key);
    })
    .map((layout): Section => {
      const superseded = old.has(layout.folder);
      const key = `${superseded} ${layout.name}`;
      const nth = (counts.get(key) ?? 0) + 1;
      counts.set(key, nth);
      const marks = [superseded && "earlier fit", nth > 1 && nth].filter(Boolean);
      const name = marks.length ? `${layout.name} (${marks.join(" ")})` : layout.name;
      const entries = entriesOf({ ...layout, name }, labels.get(layout.folder));
      return { folder: layout.folder, name, superseded, entries };
    })
    .sort(
      (a, b) =>
        +a.superseded - +b.superseded ||
        +isInputs(a) - +isInputs(b) ||
        lone(b) - lone(a) ||
        naturally(a.name, b.name),
    );
}

/** The scalars that can be the x axis. */
export const axisScalars = (sections: Section[]) =>
  sections.flatMap(({ superseded, entries }) => (superseded ? [] : entries.filter(isScalar)));

export const scalarNames = (sections: Section[]) =>
  axisScalars(sections).map(({ fullName }) => fullName);

/** Each series' chains that have current rows. */
export const chainsIn = ({ roles, state }: FeedView): ChainRanges[] =>
  (roles?.series.filter((each) => !each.superseded) ?? state?.series ?? []).map(
    (each) => each.chains,
  );

/** The names of a series' chains, if they are the lanes of a sweep. */
export const lanesIn = ({ roles }: Pick<FeedView, "roles">, folder: string) =>
  roles?.lanes && roles.series.some((each) => each.lanes && each.folder === folder)
    ? roles.lanes
    : undefined;

const UNDESCRIBED = { draws: null, warmup: null };

export function seriesOf(
  { state, info, roles, layouts }: FeedView,
  chosen: number | undefined,
): Run["series"] {
  const stored = new Map(state?.series.map((series) => [series.folder, series]));
  const byFolder = new Map(roles?.series.map((series) => [series.folder, series]));
  const names = new Map(layouts.map(({ folder, name }) => [folder, name]));
  const described = new Map(Object.entries(info?.described ?? {}));
  return (folder) => {
    const name = names.get(folder) ?? folder;
    const { chains: ranges = [[0, 0]] } = byFolder.get(folder) ?? stored.get(folder) ?? {};
    const position = positionOf(ranges, chosen);
    const chain = chainAt(ranges, position);
    return {
      name,
      role: byFolder.get(folder)?.role ?? null,
      description: described.get(name) ?? UNDESCRIBED,
      rows: stored.get(folder)?.rows ?? 0,
      isCut: byFolder.get(folder)?.is_cut ?? false,
      warmupApart: byFolder.get(folder)?.warmup_apart ?? false,
      ranges,
      count: countChains(ranges),
      chains: chainsAround(ranges, position),
      chain,
      chainName: lanesIn({ roles }, folder)?.names[chain] ?? `chain ${chain}`,
    };
  };
}

export function useRun(feed: Feed, state: RunState, chain: number | undefined): Run {
  const { view } = feed;
  const sections = useMemo(() => sectionsOf(view), [view.layouts, sectionsKey(view)]);
  const entries = useMemo(() => sections.flatMap((section) => section.entries), [sections]);
  const errors = useMemo(() => errorsOf(entries), [entries]);
  const aim = view.roles?.aim ?? null;
  return { feed, state, sections, entries, errors, aim, series: seriesOf(view, chain) };
}
