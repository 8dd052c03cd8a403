import { useEffect, useMemo, useState } from "preact/hooks";
import { useMayWrite } from "../access";
import { linkTo, useAddress } from "../address";
import type { Absence, RunInfo, RunState } from "../api";
import * as format from "../format";
import type { Feed } from "../live/feed";
import { useFeeds } from "../live/following";
import { Delete, Rename, Stop } from "../parts/Actions";
import { Progresses } from "../parts/Bars";
import { Details } from "../parts/Details";
import { Disconnected, Notice, StatusBadge } from "../parts/Notice";
import { Remarks } from "../parts/Remarks";
import { Search, Toolbar } from "../parts/Toolbar";
import { Charts } from "../run/Charts";
import { chainsIn, scalarNames, useRun } from "../run/context";
import { Health } from "../run/Health";
import { LeafView } from "../run/LeafView";
import { Processes } from "../run/Processes";
import { Tree } from "../run/Tree";
import { viewOf } from "../run/views";
import { SamplerView } from "../sampler/SamplerView";

/** Narrower than this, the tree stands above the charts, and so starts closed. */
const WIDE = "(min-width: 901px)";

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
      <Remarks run={state} note={info.note} />
      <Troubles {...{ state, info }} />
      <Health {...{ state, info }} />
      {state.bars.length > 0 && <Progresses {...{ state, running }} />}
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
      <Details info={info} />
    </>
  );
}

function Heading({ state, info }: { state: RunState; info: RunInfo }) {
  const mayWrite = useMayWrite();
  return (
    <header class="heading">
      <h1>
        <bdi>{state.name}</bdi>
      </h1>
      <StatusBadge status={state.status} />
      {state.stopping && <span class="warn">stopping…</span>}
      <span class="quiet">
        {format.date(state.started)} · {format.duration(state.updated - state.started)}
        {info.attempts > 1 && ` · ${info.attempts} attempts`}
      </span>
      <code class="quiet id">{state.id}</code>
      {mayWrite && (
        <div class="controls">
          {state.stoppable && !state.stopping && <Stop run={state} />}
          <Rename run={state} />
          {state.status !== "running" && (
            <Delete runs={[state]} onDeleted={() => location.assign("./")} />
          )}
        </div>
      )}
    </header>
  );
}

function Views({ feed, state }: { feed: Feed; state: RunState }) {
  const address = useAddress();
  const run = useRun(feed, state, address.whole("chain"));
  const [wide] = useState(() => matchMedia(WIDE).matches);
  const view = address.text("view");
  const entry = view === "leaf" && run.entries.find(({ id }) => id === address.text("leaf"));
  const scalars = useMemo(() => scalarNames(run.sections), [run.sections]);
  const sampler = view === "sampler";
  return (
    <>
      <div id="view" />
      <div class="toolbar">
        <nav class="tabs" aria-label="Views">
          <a {...linkTo(viewOf(address))} aria-current={!sampler && !entry}>
            Charts
          </a>
          <a {...linkTo(viewOf(address, { view: "sampler" }))} aria-current={sampler}>
            Sampler
          </a>
        </nav>
        <Search label="Search leaves" />
        <Toolbar chains={chainsIn(feed.view)} scalars={scalars} />
      </div>
      {sampler ? (
        <SamplerView run={run} />
      ) : (
        <div class="with-tree">
          <details class="tree" open={wide}>
            <summary>
              {format.count(run.entries.length)} {run.entries.length === 1 ? "leaf" : "leaves"}
            </summary>
            <nav aria-label="Leaves">
              <Tree entries={run.entries} />
            </nav>
          </details>
          {entry ? <LeafView key={entry.id} {...{ run, entry }} /> : <Charts run={run} />}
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

function Troubles({ state, info }: { state: RunState; info: RunInfo }) {
  return (
    <>
      {state.trouble && !state.damaged && (
        <Notice bad>
          The server cannot write this run: {state.trouble}. Its rows wait in the client's spool.
        </Notice>
      )}
      {state.dropped > 0 && (
        <Notice bad>
          {format.plural(state.dropped, "row")} dropped: the client could not keep them, and its
          output says why. Most often the spool is full; make room, or raise <code>every</code>.
        </Notice>
      )}
      {state.status === "lost" && (
        <Notice>
          This run has gone silent: its process was killed, or cannot reach the server. If it has
          ended, <code>jax-monitor sync</code> on its machine sends the rows that it left.
        </Notice>
      )}
      {info.stop_reason && <Notice>{info.stop_reason}</Notice>}
      {info.error && (
        <Notice bad={state.status === "failed"}>
          <pre>{info.error}</pre>
        </Notice>
      )}
    </>
  );
}
