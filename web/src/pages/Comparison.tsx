import { useMemo } from "preact/hooks";
import { useAddress } from "../address";
import { runPage } from "../api";
import { CHAINS_AT_ONCE, chainColour } from "../chains";
import { type Entry, matching, sizeOf } from "../leaves";
import type { Feed } from "../live/feed";
import { useFeeds } from "../live/following";
import type { LineTopic } from "../panels/LineChart";
import { TracePanel } from "../panels/TracePanel";
import { Disconnected, Notice, StatusBadge } from "../parts/Notice";
import { Some } from "../parts/Some";
import { Search, Toolbar } from "../parts/Toolbar";
import { chainsIn, sectionsKey, sectionsOf, seriesOf } from "../run/context";
import { settings } from "../settings";

/** As many as there are colours. */
export const MOST_RUNS = CHAINS_AT_ONCE;
const LEAVES_AT_FIRST = 24;

const nameOf = (feed: Feed) => feed.view.state?.name ?? feed.runId;

/** Several runs on the same charts: each scalar, and the norm of each tensor. */
export function Comparison({ ids }: { ids: string[] }) {
  const address = useAddress();
  const feeds = useFeeds([...new Set(ids)].slice(0, MOST_RUNS));
  const leaves = useMemo(
    () => leavesOf(feeds),
    [feeds, feeds.map(({ view }) => sectionsKey(view)).join()],
  );
  const series = feeds.map(({ view }) => seriesOf(view, address.whole("chain")));

  function topicsOf(entries: Map<Feed, Entry>): LineTopic[] {
    return [...entries].map(([feed, entry]) => {
      const at = feeds.indexOf(feed);
      const chains = [series[at]?.(entry.folder).chain ?? 0];
      const measure = sizeOf(entry) > 1 ? "norm" : "element";
      const subject = {
        kind: "lines",
        folder: entry.folder,
        leaf: entry.index,
        chains,
        measure,
      } as const;
      return { feed, subject, name: nameOf(feed), colour: chainColour(at) };
    });
  }

  return (
    <>
      {feeds.some(({ view }) => view.connection === "broken") && <Disconnected />}
      <header class="heading">
        <h1>Comparing {feeds.length} runs</h1>
      </header>
      {feeds.map(
        ({ runId, view }) => view.absence && <Notice key={runId}>{view.absence.problem}</Notice>,
      )}
      <Differences feeds={feeds} />
      <div class="toolbar">
        <Search label="Search leaves" />
        <Toolbar chains={feeds.flatMap(({ view }) => chainsIn(view))} />
      </div>
      <div class="cards overlays">
        <Some
          items={matching(leaves, address.text("q") ?? "")}
          first={LEAVES_AT_FIRST}
          noun="leaves"
        >
          {({ fullName, entries }) => (
            <TracePanel key={fullName} id={fullName} name={fullName} topics={topicsOf(entries)} />
          )}
        </Some>
      </div>
    </>
  );
}

/** Those that most runs share come first. */
function leavesOf(feeds: Feed[]) {
  const found = new Map<string, Map<Feed, Entry>>();
  for (const feed of feeds) {
    for (const entry of sectionsOf(feed.view).flatMap((each) =>
      each.superseded ? [] : each.entries,
    )) {
      if (!sizeOf(entry) || entry.bounds) continue;
      // As the Optax integration names a norm, so that reduced runs overlay the others.
      const name = sizeOf(entry) > 1 ? `${entry.fullName}/norm` : entry.fullName;
      found.set(name, (found.get(name) ?? new Map()).set(feed, entry));
    }
  }
  return [...found]
    .map(([fullName, entries]) => ({ fullName, entries }))
    .sort((a, b) => b.entries.size - a.entries.size);
}

function Differences({ feeds }: { feeds: Feed[] }) {
  const configs = feeds.map(({ view }) => new Map(settings(view.info?.config ?? {})));
  const names = [...new Set(configs.flatMap((config) => [...config.keys()]))];
  const differing = names.filter(
    (name) => new Set(configs.map((config) => config.get(name))).size > 1,
  );
  const same = names.length - differing.length;
  return (
    <div class="sheet differences">
      <table aria-label="Differences in config">
        <thead>
          <tr>
            <th scope="col">Run</th>
            <th scope="col">Status</th>
            {differing.map((name) => (
              <th key={name} scope="col">
                <bdi>{name}</bdi>
              </th>
            ))}
          </tr>
        </thead>
        <tbody>
          {feeds.map((feed, at) => (
            <tr key={feed.runId}>
              <th scope="row">
                <i class="swatch" style={{ background: `var(${chainColour(at)})` }} />
                <a href={runPage(feed.runId)}>
                  <bdi>{nameOf(feed)}</bdi>
                </a>
              </th>
              <td>{feed.view.state && <StatusBadge status={feed.view.state.status} />}</td>
              {differing.map((name) => (
                <td key={name} class="setting">
                  <bdi>{configs[at]?.get(name) ?? "–"}</bdi>
                </td>
              ))}
            </tr>
          ))}
        </tbody>
      </table>
      <p class="quiet">
        {differing.length
          ? `Settings that are the same in all: ${same}.`
          : "Their configs do not differ."}
      </p>
    </div>
  );
}
