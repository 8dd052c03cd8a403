import { useEffect, useState } from "preact/hooks";
import { Address, linkTo } from "../address";
import { useEdits, useQuery } from "../data/hooks";
import * as format from "../format";
import { Purge } from "../parts/actions";
import { ShowMore } from "../parts/controls";
import { noteDeletion } from "../parts/deletions";
import { Notice, QueryError } from "../parts/notices";

const REFRESH_MS = 10_000;
const RUNS_AT_FIRST = 50;

export function Bin() {
  const edits = useEdits();
  const [changes, setChanges] = useState(0);
  const [problem, setProblem] = useState<string>();
  const { data: runs, error } = useQuery("bin", {}, () => REFRESH_MS, changes);
  const onChanged = () => setChanges((count) => count + 1);
  useEffect(() => noteDeletion([], false), []);

  function restore(id: string): void {
    setProblem(undefined);
    edits
      ?.restore(id)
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
              <span class="quiet">
                {format.plural(run.rows, "row")} · deleted {format.date(run.deleted)} · kept until{" "}
                {format.date(run.expires)}
              </span>
              {edits && (
                <span class="controls trailing">
                  <button type="button" onClick={() => restore(run.id)}>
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
