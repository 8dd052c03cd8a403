// What a run's page says of the run itself, above and below its charts.

import { Address } from "../address";
import type { ProcessState, RunInfo, RunState, RunSummary } from "../api";
import { useEdits, useSource } from "../data/hooks";
import * as format from "../format";
import { Annotate, Delete, Rename, Stop } from "../parts/actions";
import { Notice, StatusBadge } from "../parts/notices";
import { tagSearch } from "../parts/tags";

export function Heading({ state, info }: { state: RunState; info: RunInfo }) {
  const edits = useEdits();
  const { reportFile } = useSource();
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
      <div class="controls">
        {reportFile && (
          <a
            class="button"
            href={reportFile(state.id)}
            title="One HTML file, which needs no server"
            download
          >
            Report
          </a>
        )}
        {edits && state.stoppable && !state.stopping && <Stop run={state} edits={edits} />}
        {edits && <Rename run={state} edits={edits} />}
        {edits && state.status !== "running" && (
          <Delete runs={[state]} edits={edits} onDeleted={() => location.assign("./")} />
        )}
      </div>
    </header>
  );
}

export function RunNotices({ state, info }: { state: RunState; info: RunInfo }) {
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

/** A run's tags and note, on its own page. */
export function TagsAndNote({ run, note }: { run: RunSummary; note: string }) {
  const edits = useEdits();
  return (
    <div class="controls remarks">
      {run.tags.map((tag) => (
        <a key={tag} class="tag" href={`./${new Address().with({ q: tagSearch(tag) }).fragment}`}>
          <bdi>{tag}</bdi>
        </a>
      ))}
      {note && <bdi class="remark">{note}</bdi>}
      {edits && <Annotate {...{ run, note, edits }} />}
    </div>
  );
}

const LAGGING_SECONDS = 2;

/** The processes of a run on several hosts. */
export function Processes({ processes, running }: { processes: ProcessState[]; running: boolean }) {
  return (
    // biome-ignore lint/a11y/noNoninteractiveTabindex: it scrolls
    <ul class="processes" aria-label="Processes" tabIndex={0}>
      {processes.map(({ index, host, rows, connected, lag }) => (
        <li key={index}>
          process {index}{" "}
          <span class="quiet">
            <bdi>{host}</bdi> · {format.plural(rows, "row")}
          </span>
          {lag >= LAGGING_SECONDS && <span class="warn"> · {format.duration(lag)} behind</span>}
          {running && !connected && <span class="bad"> · not connected</span>}
        </li>
      ))}
    </ul>
  );
}

const STATES: Record<string, string> = {
  true: ", with uncommitted changes",
  false: ", clean",
  null: "; git took too long to say whether files had changed",
};

type Fact = [name: string, value: string];

export const Facts = ({ facts }: { facts: Fact[] }) => (
  <dl>
    {facts.map(([name, value]) => (
      <div key={name}>
        <dt>{name}</dt>
        <dd>{value}</dd>
      </div>
    ))}
  </dl>
);

function FactSection({ title, facts }: { title: string; facts: Fact[] }) {
  return (
    <section aria-label={title}>
      <h2>{title}</h2>
      {facts.length === 0 && <p class="quiet">None. Pass one with mc.run(config=...).</p>}
      <Facts facts={facts} />
    </section>
  );
}

export function Details({ state, info }: { state: RunState; info: RunInfo }) {
  const environment: Fact[] = [
    ["command", info.command.join(" ")],
    ["commit", info.git ? info.git.commit + STATES[String(info.git.dirty)] : ""],
    ["host", info.host],
    ["devices", info.devices.join(", ")],
    ...Object.entries(info.versions),
  ];
  return (
    <div class="details">
      <FactSection title="Config" facts={info.settings} />
      <FactSection title="Environment" facts={environment.filter(([, value]) => value)} />
      {state.system.length > 0 && <FactSection title="System" facts={state.system} />}
    </div>
  );
}
