import { useEffect, useMemo, useState } from "preact/hooks";
import type { Layout, RunInfo, RunState } from "../api";
import * as format from "../format";
import { type Absence, Feed, type RunView } from "../live/feed";
import { Bars } from "../parts/Bars";
import { Details } from "../parts/Details";
import { Disconnected, Notice, StatusBadge } from "../parts/Notice";
import { SeriesSection } from "../parts/SeriesSection";

const byName = (a: Layout, b: Layout) => a.name.localeCompare(b.name, undefined, { numeric: true });

export function RunPage({ id }: { id: string }) {
  const [view, setView] = useState<RunView>({ connection: "connecting", layouts: [] });
  const feed = useMemo(() => new Feed(id, setView), [id]);
  const { state, info, layouts, absence, connection } = view;

  useEffect(() => {
    feed.connect();
    return () => feed.close();
  }, [feed]);

  useEffect(() => {
    document.title = `${state?.name ?? id} · jax-monitor`;
  }, [state?.name, id]);

  if (absence) return <Absent {...absence} />;
  if (!state || !info) {
    return connection === "broken" ? <Disconnected /> : <p class="quiet">Loading…</p>;
  }
  const series = new Map(state.series.map((each) => [each.folder, each]));
  return (
    <>
      {connection === "broken" && <Disconnected />}
      <header class="heading">
        <h1>
          <bdi>{state.name}</bdi>
        </h1>
        <StatusBadge status={state.status} />
        <span class="quiet">
          {format.date(state.started)} · {format.duration(state.updated - state.started)}
          {info.attempts > 1 && ` · ${info.attempts} attempts`}
          {state.cost !== null && ` · monitoring costs ${format.share(state.cost)}`}
        </span>
        <code class="quiet id">{id}</code>
      </header>
      <Troubles state={state} info={info} />
      {state.bars.length > 0 && <Bars bars={state.bars} running={state.status === "running"} />}
      {layouts.length === 0 && (
        <p class="blank">
          <span>
            No rows{state.status === "running" && " yet; the loop may still be compiling"}. Record
            some with <code>mc.snapshot("name", value, step)</code>.
          </span>
        </p>
      )}
      <div class="all-series">
        {layouts.toSorted(byName).map((layout) => {
          const found = series.get(layout.folder);
          const key = `${layout.folder} ${layout.name}`;
          return found && <SeriesSection key={key} feed={feed} layout={layout} state={found} />;
        })}
      </div>
      <Details info={info} />
    </>
  );
}

function Absent({ kind, problem }: Absence) {
  return (
    <Notice bad={kind === "damaged"}>
      {problem}{" "}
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
      {state.trouble && (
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
      {info.error && (
        <Notice bad={state.status === "failed"}>
          <pre>{info.error}</pre>
        </Notice>
      )}
    </>
  );
}
