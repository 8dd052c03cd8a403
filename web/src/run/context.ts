// What the parts of a run's page need to know of it.

import { useMemo } from "preact/hooks";
import type { ChainRanges, RunState, SeriesLayout } from "../api";
import { chainAt, chainsAround, countChains, positionOf } from "../chains";
import { type Entry, entriesOf, naturally, sizeOf } from "../leaves";
import type { Feed } from "../live/feed";

export interface Section {
  folder: string;
  name: string;
  entries: Entry[];
}

export interface SeriesNow {
  rows: number;
  ranges: ChainRanges;
  count: number;
  /** A line chart shows all of these, and other views only `chain`. */
  chains: number[];
  chain: number;
}

export interface Run {
  feed: Feed;
  state: RunState;
  sections: Section[];
  entries: Entry[];
  series(folder: string): SeriesNow;
}

/** A lone scalar, such as a loss, is what one looks at first. */
export function sectionsOf(layouts: SeriesLayout[]): Section[] {
  const lone = ({ leaves }: SeriesLayout) =>
    +(leaves.length === 1 && leaves.every((l) => sizeOf(l) === 1));
  return layouts
    .toSorted((a, b) => lone(b) - lone(a) || naturally(a.name, b.name))
    .map((layout) => ({ ...layout, entries: entriesOf(layout) }));
}

export function seriesOf(state: RunState, chosen: number | undefined): Run["series"] {
  const byFolder = new Map(state.series.map((series) => [series.folder, series]));
  return (folder) => {
    const { rows = 0, chains: ranges = [[0, 0]] } = byFolder.get(folder) ?? {};
    const position = positionOf(ranges, chosen);
    const [chains, chain] = [chainsAround(ranges, position), chainAt(ranges, position)];
    return { rows, ranges, count: countChains(ranges), chains, chain };
  };
}

export function useRun(feed: Feed, state: RunState, chain: number | undefined): Run {
  const { layouts } = feed.view;
  const sections = useMemo(() => sectionsOf(layouts), [layouts]);
  const entries = useMemo(() => sections.flatMap((section) => section.entries), [sections]);
  return { feed, state, sections, entries, series: seriesOf(state, chain) };
}
