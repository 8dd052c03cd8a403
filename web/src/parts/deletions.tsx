// The latest deletion, which the list offers to undo. It outlasts the way from a run's page.

import { useState } from "preact/hooks";
import { useSource } from "../data/hooks";
import type { Edits, Source } from "../data/source";
import * as format from "../format";
import { leaveForNextPage, takeFromLastPage } from "../storage";
import { Store, useStore } from "../store";
import { Notice } from "./notices";

const KEY = "jax-monitor deleted";

const deleted = new Store(takeFromLastPage<string[]>(KEY) ?? []);

export function noteDeletion(ids: string[], leaving: boolean): void {
  deleted.set(ids);
  if (leaving) leaveForNextPage(KEY, ids);
}

/** Does something to each run in turn, for as long as `continues`. One failure stops no other. */
export async function forEachRun(
  ids: string[],
  act: (id: string, at: number) => Promise<unknown>,
  continues = () => true,
) {
  const [done, problems]: [string[], Set<string>] = [[], new Set()];
  for (const [at, id] of ids.entries()) {
    if (!continues()) break;
    await act(id, at).then(
      () => done.push(id),
      (error: Error) => problems.add(error.message),
    );
  }
  return { done, problem: [...problems].join(" ") };
}

/** A run that someone else has restored meanwhile is no failure. */
export const restore = (source: Source, edits: Edits, run: string) =>
  edits.restore(run).catch((error: Error) =>
    source.query("detail", { run }).then(
      async () => {
        if ((await source.query("bin", {})).some(({ id }) => id === run)) throw error;
      },
      () => Promise.reject(error),
    ),
  );

export function Undo({ onChanged }: { onChanged(): void }) {
  const source = useSource();
  const { edits } = source;
  const ids = useStore(deleted);
  const [waiting, setWaiting] = useState(false);
  const [problem, setProblem] = useState("");

  async function undo(edits: Edits): Promise<void> {
    setWaiting(true);
    const outcome = await forEachRun(ids, (id) => restore(source, edits, id));
    deleted.set(ids.filter((id) => !outcome.done.includes(id)));
    setProblem(outcome.problem);
    setWaiting(false);
    onChanged();
  }

  if (!ids.length || !edits) return null;
  return (
    <div class="undo">
      <Notice>
        <span class="controls">
          Moved {format.plural(ids.length, "run")} to the bin.
          <button type="button" disabled={waiting} onClick={() => undo(edits)}>
            Undo
          </button>
          <button type="button" class="switch" onClick={() => deleted.set([])}>
            Dismiss
          </button>
          {problem && <span class="bad">{problem}</span>}
        </span>
      </Notice>
    </div>
  );
}
