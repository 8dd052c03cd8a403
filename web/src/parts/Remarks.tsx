import { useMayWrite } from "../access";
import { Address } from "../address";
import type { RunSummary } from "../api";
import { tagSearch } from "../list/choice";
import { Annotate } from "./Actions";

/** A run's tags and note, on its own page. */
export function Remarks({ run, note }: { run: RunSummary; note: string }) {
  const mayWrite = useMayWrite();
  return (
    <div class="controls remarks">
      {run.tags.map((tag) => (
        <a key={tag} class="tag" href={`./${new Address().with({ q: tagSearch(tag) }).fragment}`}>
          <bdi>{tag}</bdi>
        </a>
      ))}
      {note && <bdi class="remark">{note}</bdi>}
      {mayWrite && <Annotate {...{ run, note }} />}
    </div>
  );
}
