// A comparison's charts: a line for each of a few runs, or a band for each group.

import type { ComponentChildren } from "preact";
import { useMemo } from "preact/hooks";
import { useAddress } from "../address";
import type { Contrast, RunGroup } from "../api";
import { colourAt } from "../chains";
import { useFeeds, useQuery } from "../data/hooks";
import { chainsIn, scalarNames, sectionsKey, sectionsOf, seriesOf } from "../data/run";
import type { Feed, RunChoice } from "../data/source";
import * as format from "../format";
import { type Entry, fullNameOf, matching, sizeOf } from "../leaves";
import { figure } from "../list/cells";
import { nounOf } from "../list/choice";
import { BandChart } from "../panels/BandChart";
import { MediaPanel } from "../panels/MediaPanel";
import { Panel, useSwitch } from "../panels/Panel";
import { TracePanel } from "../panels/TracePanel";
import { Toolbar, useTimeline } from "../panels/timeline";
import type { LineTopic } from "../panels/traces";
import { Search, ShowMore } from "../parts/controls";
import { Notice } from "../parts/notices";
import { ranked } from "./colours";

/** A few runs, live and row by row: each scalar, the norm of each tensor, and media side by side. */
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
          const tools = some && <span class="quiet">{some}</span>;
          if (entries[0]?.[1].media) {
            const sides = topicsOf(entries).map(({ feed, subject, name, colour }, at) => {
              const [, entry] = entries[at] as [Feed, Entry];
              return { feed, entry, chain: subject.chains[0] ?? 0, name, colour };
            });
            return (
              <MediaPanel
                key={`media ${fullName}`}
                id={fullName}
                name={fullName}
                size="wide"
                topics={sides}
                tools={tools}
              />
            );
          }
          return (
            <TracePanel
              key={fullName}
              id={fullName}
              name={fullName}
              topics={topicsOf(entries)}
              compared
              tools={tools}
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
      const name = fullNameOf(layout, entry) + (sizeOf(entry) > 1 && !entry.media ? "/norm" : "");
      const key = `${+!!entry.media}${name}`;
      found.set(key, [...(found.get(key) ?? []), [feed, entry]]);
    }
  }
  const places = new Map(results.map((name, at) => [name, at]));
  const place = (name: string) => places.get(name) ?? places.size;
  return [...found]
    .map(([key, entries]) => ({ fullName: key.slice(1), entries }))
    .sort((a, b) => place(a.fullName) - place(b.fullName) || b.entries.length - a.entries.length);
}

const LIVE_MS = 2000;
const NO_CELLS: never[] = [];

interface BandsProps {
  contrast: Contrast;
  choice: RunChoice;
}

/** Any number of runs or groups, on a chart for each scalar. */
export function Bands({ contrast, choice }: BandsProps) {
  const results = contrast.results.map((fullName) => ({ fullName }));
  return (
    <>
      <div class="toolbar">
        <Search label="Search leaves" />
        <Toolbar chains={[]} />
      </div>
      <Cards crowded items={matching(results, useAddress().text("q") ?? "")}>
        {({ fullName }) => <Card key={fullName} result={fullName} {...{ contrast, choice }} />}
      </Cards>
    </>
  );
}

function Card(props: BandsProps & { result: string }) {
  const [log, logButton] = useSwitch("log", props.result, "Logarithmic scale");
  return (
    <Panel name={props.result} tools={logButton}>
      <Curves {...props} log={log} />
    </Panel>
  );
}

function Curves({ contrast, choice, result, log }: BandsProps & { result: string; log: boolean }) {
  const { axis, window, smoothing } = useTimeline();
  const { groups, rows } = contrast;
  const [start, end] = window ?? [];
  const live = groups.some(({ statuses }) => statuses.running);
  const { data, error, stale } = useQuery(
    "curves",
    { ...choice, result, axis, start, end, smoothing },
    () => (live ? LIVE_MS : undefined),
    live || `${rows} ${groups.map(({ key }) => key)}`,
  );
  const bands = ranked(contrast).map(({ key, label, colour }) => {
    const last = data?.last[key]?.mean;
    const cells = data?.cells[key] ?? NO_CELLS;
    return { key, name: label, colour, cells, last: last && figure(last) };
  });
  const left = [
    !!data?.lacking && ` · ${format.plural(data.lacking, "run")} without it`,
    !!data?.unreadable && ` · ${format.plural(data.unreadable, "run")} cannot be read`,
    data?.thinned && " · evenly spaced steps only",
  ];
  return (
    <BandChart
      {...{ bands, log }}
      id={result}
      label={result}
      member={nounOf(groups.flatMap(({ ids }) => ids))}
      compared
      busy={stale}
      problem={stale ? error?.message : undefined}
      note={left.filter(Boolean).join("")}
    />
  );
}

const AT_FIRST = 24;

interface CardsProps<T> {
  items: T[];
  loading?: boolean;
  /** Whether each has many lines, and so needs more room. */
  crowded?: boolean;
  children(item: T): ComponentChildren;
}

/** The charts of a comparison. */
function Cards<T>({ items, loading, crowded, children }: CardsProps<T>) {
  const searched = useAddress().text("q");
  if (!items.length && !loading) {
    return (
      <p class="blank">
        {searched ? "No leaf has all those words in its name." : "These runs have nothing to draw."}
      </p>
    );
  }
  return (
    <div class={crowded ? "cards overlays crowded" : "cards overlays"}>
      <ShowMore items={items} first={AT_FIRST} noun="leaves">
        {children}
      </ShowMore>
    </div>
  );
}
