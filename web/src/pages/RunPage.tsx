import { useEffect, useLayoutEffect, useMemo, useState } from "preact/hooks";
import { adjust, linkTo, useAddress } from "../address";
import type { Absence, RunState } from "../api";
import { useFeeds } from "../data/hooks";
import { chainsIn, scalarNames, useRun } from "../data/run";
import type { Feed, FeedView } from "../data/source";
import * as format from "../format";
import { LayersView } from "../layers/LayersView";
import { Toolbar } from "../panels/timeline";
import { Search } from "../parts/controls";
import { Disconnected, Notice } from "../parts/notices";
import { ProgressBars } from "../parts/progress";
import { Charts } from "../run/Charts";
import { Health } from "../run/Health";
import { LeafView } from "../run/leafPanels";
import { Details, Heading, Processes, RunNotices, TagsAndNote } from "../run/summary";
import { Tree } from "../run/Tree";
import { viewOf } from "../run/views";
import { SamplerView } from "../sampler/SamplerView";

/** Narrower than this, the tree stands above the charts, and so starts closed. */
const WIDE = "(min-width: 901px)";
const FEW_LEAVES = 24;

export function RunPage({ id }: { id: string }) {
  const [feed] = useFeeds([id]) as [Feed];
  const { state, info, layouts, absence, connection } = feed.view;

  useEffect(() => {
    document.title = `${state?.name ?? id} · jax-monitor`;
  }, [state?.name, id]);

  if (absence) return <Absent {...absence} />;
  if (!state || !info) {
    return connection === "broken" ? <Disconnected /> : <p class="quiet">Loading…</p>;
  }
  const running = state.status === "running" && connection !== "broken";
  return (
    <>
      {connection === "broken" && <Disconnected />}
      <Heading {...{ state, info }} />
      <TagsAndNote run={state} note={info.note} />
      <RunNotices {...{ state, info }} />
      <Health {...{ state, info }} />
      {state.bars.length > 0 && <ProgressBars {...{ state, running }} />}
      {state.processes.length > 0 && <Processes processes={state.processes} running={running} />}
      {layouts.length ? (
        <Views {...{ feed, state }} />
      ) : (
        <p class="blank">
          <span>
            No rows{running && " yet; the loop may still be compiling"}. Record some with{" "}
            <code>mc.snapshot("name", value, step)</code>.
          </span>
        </p>
      )}
      <Details state={state} info={info} />
    </>
  );
}

/** Where the address asks for nothing, a sampler opens on its tab, and a sweep on its groups. */
function useFirstView({ roles }: FeedView): void {
  const isSweep = Object.keys(roles?.lanes?.groups ?? {}).length > 1;
  const first = roles?.sampler === "surely" ? { view: "sampler" } : isSweep && { mean: "chains" };
  const { fragment } = useAddress();
  useLayoutEffect(() => {
    if (first && !fragment) adjust(first);
  }, [!first]);
}

function Views({ feed, state }: { feed: Feed; state: RunState }) {
  const address = useAddress();
  const run = useRun(feed, state, address.whole("chain"));
  const [wide] = useState(() => matchMedia(WIDE).matches);
  const view = address.text("view");
  const entry = view === "leaf" && run.entries.find(({ id }) => id === address.text("leaf"));
  const scalars = useMemo(() => scalarNames(run.sections), [run.sections]);
  useFirstView(feed.view);
  const { roles } = feed.view;
  const tab = view === "sampler" || view === "layers" ? view : "charts";
  const tabs = [
    ["charts", "Charts", true],
    ["layers", "Layers", !!roles?.models.length],
    ["sampler", "Sampler", !!roles && roles.sampler !== "no"],
  ] as const;
  const linkOf = (view: string) => linkTo(viewOf(address, { view }));
  // A chart for each leaf of a model would bury the rest. A search still finds them.
  const inLayers =
    roles?.series.flatMap(({ folder, in_layers }) => (in_layers ? folder : [])) ?? [];
  const [kept, moved] = useMemo(() => {
    const moved = run.sections.filter(({ folder }) => inLayers.includes(folder));
    const leaves = moved.flatMap(({ entries }) => entries);
    const isCrowd =
      leaves.length > FEW_LEAVES || leaves.some(({ dims }) => dims?.[0]?.name === "layer");
    return isCrowd
      ? [run.sections.filter((each) => !moved.includes(each)), moved]
      : [run.sections, []];
  }, [run.sections, inLayers.join()]);
  const folded = moved.length > 0 && !address.text("q") && !address.text("series");
  return (
    <>
      <div id="view" />
      <div class="toolbar">
        <nav class="tabs" aria-label="Views">
          {tabs.map(
            ([name, text, suits]) =>
              (suits || name === tab) && (
                <a key={name} {...linkOf(name)} aria-current={name === tab && !entry}>
                  {text}
                </a>
              ),
          )}
        </nav>
        <Search label="Search leaves" />
        <Toolbar chains={chainsIn(feed.view)} scalars={scalars} />
      </div>
      {tab === "sampler" && <SamplerView run={run} />}
      {tab === "layers" && <LayersView run={run} />}
      {tab === "charts" && (
        <div class="with-tree">
          <details class="tree" open={wide}>
            <summary>
              {format.count(run.entries.length)} {run.entries.length === 1 ? "leaf" : "leaves"}
            </summary>
            <nav aria-label="Leaves">
              <Tree entries={run.entries} />
            </nav>
          </details>
          {entry ? (
            <LeafView key={entry.id} {...{ run, entry }} />
          ) : (
            <div>
              {(!folded || kept.length > 0) && (
                <Charts run={folded ? { ...run, sections: kept } : run} />
              )}
              {folded && (
                <p class="note moved">
                  <a {...linkOf("layers")}>Layers</a> shows{" "}
                  <bdi>{moved.map(({ name }) => name).join(", ")}</bdi>. For the chart of one leaf,
                  search for it, or choose it in the tree.
                </p>
              )}
            </div>
          )}
        </div>
      )}
    </>
  );
}

function Absent({ kind, problem }: Absence) {
  return (
    <Notice bad={kind === "damaged"}>
      {problem}{" "}
      {kind === "deleted" && (
        <>
          If that was done on the page, it stays for some days in <a href="./#view=bin">the bin</a>.
        </>
      )}
      {kind === "missing" && (
        <>
          It appears here once its process connects. If that has ended, run{" "}
          <code>jax-monitor sync</code> on its machine.
        </>
      )}
    </Notice>
  );
}
