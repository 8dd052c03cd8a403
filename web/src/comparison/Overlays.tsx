import { useMemo } from "preact/hooks";
import { useAddress } from "../address";
import type { RunGroup } from "../api";
import { type Entry, fullNameOf, matching, sizeOf } from "../leaves";
import type { Feed } from "../live/feed";
import { useFeeds } from "../live/following";
import type { LineTopic } from "../panels/LineChart";
import { TracePanel } from "../panels/TracePanel";
import { Notice } from "../parts/Notice";
import { Search, Toolbar } from "../parts/Toolbar";
import { chainsIn, scalarNames, sectionsKey, sectionsOf, seriesOf } from "../run/context";
import { Cards } from "./Cards";
import { colourAt } from "./colours";

/** A few runs, live and row by row: each scalar, and the norm of each tensor. */
export function Overlays({ runs, results }: { runs: RunGroup[]; results: string[] }) {
  const address = useAddress();
  const feeds = useFeeds(runs.map(({ key }) => key));
  const leaves = useMemo(
    () => leavesOf(feeds, results),
    [feeds, feeds.map(({ view }) => sectionsKey(view)).join(), results.join()],
  );
  const scalars = useMemo(
    () => [...new Set(feeds.flatMap(({ view }) => scalarNames(sectionsOf(view))))],
    [leaves],
  );
  const series = feeds.map(({ view }) => seriesOf(view, address.whole("chain")));

  function topicsOf(entries: [Feed, Entry][]): LineTopic[] {
    let spare = feeds.length;
    return entries.map(([feed, entry], i) => {
      const at = feeds.indexOf(feed);
      const { chain = 0, count = 1 } = series[at]?.(entry.folder) ?? {};
      const measure = sizeOf(entry) > 1 ? "norm" : "element";
      const subject = { kind: "lines", folder: entry.folder, leaf: entry.index, measure } as const;
      const nth = entries.slice(0, i + 1).filter(([other]) => other === feed).length;
      const banded = address.text("mean") === "chains" && measure === "element";
      const marks = [nth > 1 && `(${nth})`, count > 1 && !banded && `chain ${chain}`];
      return {
        feed,
        subject: { ...subject, chains: [chain] },
        name: [runs[at]?.label, ...marks].filter(Boolean).join(" "),
        colour: colourAt(nth > 1 ? spare++ : at),
      };
    });
  }

  return (
    <>
      {feeds.map(
        ({ runId, view }) => view.absence && <Notice key={runId}>{view.absence.problem}</Notice>,
      )}
      <div class="toolbar">
        <Search label="Search leaves" />
        <Toolbar chains={feeds.flatMap(({ view }) => chainsIn(view))} scalars={scalars} />
      </div>
      <Cards
        items={matching(leaves, address.text("q") ?? "")}
        loading={feeds.some(({ view }) => !view.state && !view.absence)}
      >
        {({ fullName, entries }) => {
          const having = new Set(entries.map(([feed]) => feed)).size;
          const some = having < feeds.length && `in ${having} of ${feeds.length} runs`;
          return (
            <TracePanel
              key={fullName}
              id={fullName}
              name={fullName}
              topics={topicsOf(entries)}
              compared
              tools={some && <span class="quiet">{some}</span>}
            />
          );
        }}
      </Cards>
    </>
  );
}

/** Siblings share a chart. The order is that of `results`, and then of what most runs share. */
function leavesOf(feeds: Feed[], results: string[]) {
  const found = new Map<string, [Feed, Entry][]>();
  for (const feed of feeds) {
    const layouts = new Map(feed.view.layouts.map((layout) => [layout.folder, layout]));
    const sections = sectionsOf(feed.view).filter(({ superseded }) => !superseded);
    for (const entry of sections.flatMap(({ entries }) => entries)) {
      const layout = layouts.get(entry.folder);
      if (!layout || !sizeOf(entry) || entry.bounds) continue;
      // As the Optax integration names a norm, so that reduced runs overlay the others.
      const name = fullNameOf(layout, entry) + (sizeOf(entry) > 1 ? "/norm" : "");
      found.set(name, [...(found.get(name) ?? []), [feed, entry]]);
    }
  }
  const places = new Map(results.map((name, at) => [name, at]));
  const place = (name: string) => places.get(name) ?? places.size;
  return [...found]
    .map(([fullName, entries]) => ({ fullName, entries }))
    .sort((a, b) => place(a.fullName) - place(b.fullName) || b.entries.length - a.entries.length);
}
