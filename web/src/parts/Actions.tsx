// The buttons that change runs, each with its question.

import type { ComponentChildren } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { type RunSummary, request, runRoute } from "../api";
import * as format from "../format";

interface Props {
  verb: string;
  title: string;
  children: ComponentChildren;
  act(form: FormData): Promise<unknown>;
}

function Action(props: Props) {
  const [asking, setAsking] = useState(false);
  return (
    <>
      <button type="button" onClick={() => setAsking(true)}>
        {props.verb}
      </button>
      {asking && <Question {...props} onClose={() => setAsking(false)} />}
    </>
  );
}

function Question({ verb, title, children, act, onClose }: Props & { onClose(): void }) {
  const dialog = useRef<HTMLDialogElement>(null);
  const [problem, setProblem] = useState<string>();
  const [waiting, setWaiting] = useState(false);
  const close = () => dialog.current?.close();
  useLayoutEffect(() => dialog.current?.showModal(), []);

  return (
    <dialog ref={dialog} aria-label={title} onClose={onClose}>
      <form
        onSubmit={(event) => {
          event.preventDefault();
          setWaiting(true);
          act(new FormData(event.currentTarget))
            .then(close, (error: Error) => setProblem(error.message))
            .finally(() => setWaiting(false));
        }}
      >
        <h2>{title}</h2>
        {children}
        {problem && (
          <p class="bad" role="alert">
            {problem}
          </p>
        )}
        <div class="controls answers">
          <button type="button" onClick={close}>
            Cancel
          </button>
          <button type="submit" class="primary" disabled={waiting}>
            {verb}
          </button>
        </div>
      </form>
    </dialog>
  );
}

export function Rename({ run, onDone }: { run: RunSummary; onDone?(): void }) {
  const act = (form: FormData) =>
    request(runRoute(run.id), "PATCH", { name: form.get("name") }).then(onDone);
  return (
    <Action verb="Rename" title="Rename this run" act={act}>
      <input name="name" aria-label="Name" required maxLength={256} defaultValue={run.name} />
    </Action>
  );
}

export function Delete({ runs, onDeleted }: { runs: RunSummary[]; onDeleted(id: string): void }) {
  async function act(): Promise<void> {
    for (const { id } of runs) await request(runRoute(id), "DELETE").then(() => onDeleted(id));
  }
  return (
    <Action verb="Delete" title={`Delete ${format.plural(runs.length, "run")}`} act={act}>
      <p>
        This removes every row of <bdi>{runs.map((run) => run.name).join(", ")}</bdi> from the
        store, for good.
      </p>
    </Action>
  );
}

export function Stop({ run }: { run: RunSummary }) {
  return (
    <Action
      verb="Stop"
      title="Stop this run"
      act={() => request(runRoute(run.id, "/stop"), "POST")}
    >
      <p>Its loop ends when it next checks. The rows so far are kept.</p>
    </Action>
  );
}
