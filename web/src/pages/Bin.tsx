import { useEffect, useMemo, useState } from "preact/hooks";
import { Address, linkTo } from "../address";
import type { BinnedRun } from "../api";
import { useEdits, useQuery, useSource } from "../data/hooks";
import type { Edits } from "../data/source";
import * as format from "../format";
import { figure } from "../list/cells";
import { Purge } from "../parts/actions";
import { ShowMore } from "../parts/controls";
import { noteDeletion, restore } from "../parts/deletions";
import { Notice, QueryError, StatusBadge } from "../parts/notices";

const REFRESH_MS = 10_000;
const RUNS_AT_FIRST = 50;

const SETTINGS_SHOWN = 6;

/** The settings in which the runs of each name differ. */
function differingIn(runs: BinnedRun[]): Set<string> {
  const [seen, differing] = [new Map<string, string>(), new Set<string>()];
  for (const { name, settings } of runs) {
    for (const [key, text] of Object.entries(settings)) {
      const place = JSON.stringify([name, key]);
      if ((seen.get(place) ?? text) !== text) differing.add(key);
      seen.set(place, text);
    }
  }
  return differing;
}

function factsOf({ settings, result }: BinnedRun, differing: Set<string>): string {
  const all = Object.entries(settings);
  const telling = all.filter(([key]) => differing.has(key));
  const shown = (telling.length ? telling : all).slice(0, SETTINGS_SHOWN);
  const texts = [
    shown.map((pair) => pair.join("=")).join(" "),
    result && `${result[0]} ${figure(result[1])}`,
  ];
  return texts.filter(Boolean).join(" · ");
}

export function Bin() {
  const [source, edits] = [useSource(), useEdits()];
  const [changes, setChanges] = useState(0);
  const [problem, setProblem] = useState<string>();
  const { data: runs, error } = useQuery("bin", {}, () => REFRESH_MS, changes);
  const onChanged = () => setChanges((count) => count + 1);
  useEffect(() => noteDeletion([], false), []);

  const differing = useMemo(() => differingIn(runs ?? []), [runs]);

  function bringBack(edits: Edits, id: string, { detail: clicks }: MouseEvent): void {
    if (clicks > 1) return; // the next run has moved under the pointer
    setProblem(undefined);
    restore(source, edits, id)
      .catch((error: Error) => setProblem(error.message))
      .finally(onChanged);
  }

  return (
    <>
      <QueryError error={error} />
      <header class="heading">
        <h1>Bin</h1>
        <a {...linkTo(new Address())}>All runs</a>
        {edits && !!runs?.length && (
          <div class="controls trailing">
            <Purge verb="Empty the bin" {...{ runs, edits }} onDone={onChanged} />
          </div>
        )}
      </header>
      {problem && <Notice bad>{problem}</Notice>}
      {runs?.length === 0 && (
        <p class="blank">
          The bin is empty. Runs that are deleted on the page wait here for a week.
        </p>
      )}
      <ul class="bin" aria-label="Deleted runs">
        <ShowMore items={runs ?? []} first={RUNS_AT_FIRST} noun="runs" within="li">
          {(run) => (
            <li key={run.id} class="controls sheet">
              <bdi class="name">{run.name}</bdi>
              <code class="quiet">{run.id}</code>
              {run.status && <StatusBadge status={run.status} />}
              {run.tags.map((tag) => (
                <bdi key={tag} class="tag">
                  {tag}
                </bdi>
              ))}
              <bdi class="settings">{factsOf(run, differing)}</bdi>
              <span class="quiet">
                {run.started > 0 && `started ${format.date(run.started)} · `}
                {format.plural(run.rows, "row")} · deleted {format.date(run.deleted)} · kept until{" "}
                {format.date(run.expires)}
              </span>
              {edits && (
                <span class="controls trailing">
                  <button type="button" onClick={(event) => bringBack(edits, run.id, event)}>
                    Restore
                  </button>
                  <Purge verb="Delete for good" runs={[run]} edits={edits} onDone={onChanged} />
                </span>
              )}
            </li>
          )}
        </ShowMore>
      </ul>
    </>
  );
}
