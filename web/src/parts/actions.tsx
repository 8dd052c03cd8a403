// The buttons that change runs, each with its dialog.

import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";
import type { RunChanges, RunSummary } from "../api";
import { useSource } from "../data/hooks";
import type { Edits } from "../data/source";
import * as format from "../format";
import { Dialog } from "./controls";
import { forEachRun, noteDeletion } from "./deletions";
import { readTags, writeTags } from "./tags";

type Named = Pick<RunSummary, "id" | "name">;
type Tagged = Named & Pick<RunSummary, "tags">;

interface Work {
  form: FormData;
  /** False once the user has cancelled. */
  continues(): boolean;
  setProgress(progress: string): void;
}

interface Props {
  verb: string;
  /** On the button that opens it, if not the verb. */
  opener?: string;
  title: string;
  disabled?: boolean;
  children: ComponentChildren;
  act(work: Work): Promise<unknown>;
}

/** What it asks, and of which runs, stays as it was when it opened. */
function Action(props: Props) {
  const [asked, setAsked] = useState<Props>();
  return (
    <>
      <button type="button" disabled={props.disabled && !asked} onClick={() => setAsked(props)}>
        {props.opener ?? props.verb}
      </button>
      {asked && <ActionDialog {...asked} onClose={() => setAsked(undefined)} />}
    </>
  );
}

function ActionDialog({ verb, title, children, act, onClose }: Props & { onClose(): void }) {
  const [problem, setProblem] = useState<string>();
  const [progress, setProgress] = useState<string>();
  return (
    <Dialog {...{ title, onClose }}>
      <form
        onSubmit={(event) => {
          event.preventDefault();
          const dialog = event.currentTarget.closest("dialog") as HTMLDialogElement;
          const continues = () => dialog.open && dialog.isConnected;
          setProblem(undefined);
          setProgress("");
          act({ form: new FormData(event.currentTarget), continues, setProgress })
            .then(
              () => dialog.close(),
              (error: Error) => setProblem(error.message),
            )
            .finally(() => setProgress(undefined));
        }}
      >
        <h2>{title}</h2>
        {children}
        {progress && <p role="status">{progress}</p>}
        {problem && (
          <p class="bad" role="alert">
            {problem}
          </p>
        )}
        <div class="controls answers">
          <button
            type="button"
            onClick={({ currentTarget }) => currentTarget.closest("dialog")?.close()}
          >
            Cancel
          </button>
          <button type="submit" class="primary" disabled={progress !== undefined}>
            {verb}
          </button>
        </div>
      </form>
    </Dialog>
  );
}

const TAGS_EXAMPLE = 'baseline, "wide, deep"';

const textOf = (form: FormData, name: string) => String(form.get(name) ?? "").trim();
const tagsOf = (form: FormData, name: string) => readTags(textOf(form, name));

/** `onDone` gets the runs that it was done to. If it failed for some, it then throws. */
async function toEach(
  runs: Named[],
  { continues, setProgress }: Work,
  act: (id: string) => Promise<unknown>,
  onDone: (ids: string[]) => void,
): Promise<void> {
  function step(id: string, at: number) {
    if (runs.length > 1)
      setProgress(`Run ${format.count(at + 1)} of ${format.count(runs.length)}…`);
    return act(id);
  }
  const ids = runs.map(({ id }) => id);
  const { done, problem } = await forEachRun(ids, step, continues);
  if (done.length) onDone(done);
  const others = done.length ? ` It was done for the other ${format.count(done.length)}.` : "";
  if (problem) throw new Error(problem + others);
}

/** Runs often share a name, so each has its id too. */
const Affected = ({ runs }: { runs: Named[] }) => (
  // biome-ignore lint/a11y/noNoninteractiveTabindex: a long one scrolls
  <ul class="affected" aria-label="Runs" tabIndex={0}>
    {runs.map(({ id, name }) => (
      <li key={id}>
        <bdi>{name}</bdi> <code class="quiet">{id}</code>
      </li>
    ))}
  </ul>
);

export function Rename({ run, edits, onDone }: { run: Named; edits: Edits; onDone?(): void }) {
  async function act({ form }: Work): Promise<void> {
    const name = textOf(form, "name");
    if (!name) throw new Error("A name cannot be blank. Type one, or cancel.");
    await edits.change(run.id, { name }).then(onDone);
  }
  return (
    <Action verb="Rename" title="Rename this run" act={act}>
      <input name="name" aria-label="Name" required maxLength={256} defaultValue={run.name} />
    </Action>
  );
}

export function Annotate({ run, note, edits }: { run: Tagged; note: string; edits: Edits }) {
  const source = useSource();
  const tags = writeTags(run.tags);
  let replaced = note; // an open dialog keeps the one of its own render
  // Only the edits are sent, so that what was changed elsewhere meanwhile stays.
  async function act({ form }: Work): Promise<void> {
    const typed = tagsOf(form, "tags");
    const changes: RunChanges = {
      add_tags: typed.filter((tag) => !run.tags.includes(tag)),
      remove_tags: run.tags.filter((tag) => !typed.includes(tag)),
    };
    if (textOf(form, "note") !== note.replace(/\r\n?/g, "\n").trim()) {
      const now = await source.query("detail", { run: run.id });
      if (now.note !== replaced) {
        replaced = now.note;
        throw new Error(
          `The note was changed elsewhere, to “${now.note}”. Save again to replace it.`,
        );
      }
      changes.note = textOf(form, "note");
    }
    await edits.change(run.id, changes);
  }
  const opener = `${tags || note ? "Edit" : "Add"} tags or a note`;
  return (
    <Action verb="Save" title="Tags and note" {...{ opener, act }}>
      <label class="stacked">
        Tags, with commas between them
        <input name="tags" placeholder={TAGS_EXAMPLE} defaultValue={tags} />
      </label>
      <label class="stacked">
        Note
        <textarea name="note" rows={5} maxLength={16_384} defaultValue={note} />
      </label>
    </Action>
  );
}

export function Tag({ runs, edits, onDone }: { runs: Tagged[]; edits: Edits; onDone(): void }) {
  const present = [...new Set(runs.flatMap(({ tags }) => tags))];
  function act(work: Work): Promise<void> {
    const add_tags = tagsOf(work.form, "add");
    const remove_tags = work.form.getAll("remove").map((at) => present[Number(at)] as string);
    return toEach(runs, work, (id) => edits.change(id, { add_tags, remove_tags }), onDone);
  }
  const title = `Tag ${format.plural(runs.length, "run")}`;
  return (
    <Action verb="Save" opener="Tag" disabled={!runs.length} {...{ title, act }}>
      <label class="stacked">
        Add tags, with commas between them
        <input name="add" placeholder={TAGS_EXAMPLE} />
      </label>
      {present.map((tag, at) => (
        <label key={tag}>
          <input type="checkbox" name="remove" value={at} /> Remove <bdi class="tag">{tag}</bdi>
        </label>
      ))}
    </Action>
  );
}

interface DeleteProps {
  runs: Named[];
  edits: Edits;
  onDeleted(ids: string[]): void;
}

export function Delete({ runs, edits, onDeleted }: DeleteProps) {
  const gone = new Set<string>(); // an open dialog keeps the one of its own render
  function act(work: Work): Promise<void> {
    const bin = (id: string) => edits.moveToBin(id).then(() => gone.add(id));
    const left = runs.filter(({ id }) => !gone.has(id)); // when it is tried again
    return toEach(left, work, bin, () => {
      noteDeletion([...gone], location.pathname !== new URL(document.baseURI).pathname);
      onDeleted([...gone]);
    });
  }
  const title = `Delete ${format.plural(runs.length, "run")}`;
  return (
    <Action verb="Delete" disabled={!runs.length} {...{ title, act }}>
      <Affected runs={runs} />
      <p>
        {runs.length > 1 ? "They stay" : "It stays"} in the bin for a week, and can be restored.
      </p>
    </Action>
  );
}

interface PurgeProps {
  verb: string;
  runs: Named[];
  edits: Edits;
  onDone(): void;
}

export function Purge({ verb, runs, edits, onDone }: PurgeProps) {
  const act = (work: Work) => toEach(runs, work, (id) => edits.purge(id), onDone);
  return (
    <Action title={`Delete ${format.plural(runs.length, "run")} for good`} {...{ verb, act }}>
      <Affected runs={runs} />
      <p>Every row is removed from the store. This cannot be undone.</p>
    </Action>
  );
}

export function Stop({ run, edits }: { run: RunSummary; edits: Edits }) {
  return (
    <Action verb="Stop" title="Stop this run" act={() => edits.stop(run.id)}>
      <p>Its loop ends when it next checks. The rows so far are kept.</p>
    </Action>
  );
}

/** Awaits an edit, and tells whether it was stored. Also a notice of why the last one was not. */
export function useSaving() {
  const [problem, setProblem] = useState<string>();
  async function save(edit: Promise<unknown>): Promise<boolean> {
    const problem = await edit.then(
      () => undefined,
      (error: Error) => error.message,
    );
    setProblem(problem);
    return !problem;
  }
  const failure = problem && (
    <p class="bad" role="alert">
      That was not stored: {problem}
    </p>
  );
  return [save, failure] as const;
}
