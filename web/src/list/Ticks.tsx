// The runs that are ticked, and what can be done with them.

import { useState } from "preact/hooks";
import { adjust, linkTo, useAddress } from "../address";
import type { Listing } from "../api";
import { useEdits, useSource } from "../data/hooks";
import * as format from "../format";
import { Delete, Rename, Tag } from "../parts/actions";
import { choiceOf, comparisonOf } from "./choice";

/** A proxy may refuse a request that names more, so the search then stands for them. */
const MOST_IDS = 200;

export function TickBox({
  label,
  ids,
  ticks,
}: {
  label: string;
  ids: string[];
  ticks: Set<string>;
}) {
  const others = () => [...ticks].filter((id) => !ids.includes(id));
  const count = ids.filter((id) => ticks.has(id)).length;
  return (
    <td class="tick">
      <input
        type="checkbox"
        aria-label={`Choose ${label}`}
        checked={count === ids.length}
        indeterminate={count > 0 && count < ids.length}
        onChange={({ currentTarget }) =>
          adjust({ tick: currentTarget.checked ? [...others(), ...ids] : others() })
        }
      />
    </td>
  );
}

interface Props {
  page: Listing;
  /** Whether the page answers an earlier search. */
  stale: boolean;
  ticks: Set<string>;
  onChanged(): void;
}

/** Only the ticked runs that the search finds count. A lane can be compared, but not changed. */
export function TickBar({ page, stale, ticks, onChanged }: Props) {
  const address = useAddress();
  const source = useSource();
  const edits = useEdits();
  const [problem, setProblem] = useState<string>();
  const found = stale ? [] : (page.everyone ?? []).filter(({ key }) => ticks.has(key));
  const runs = found.filter(({ key, id }) => key === id);
  const hidden = stale ? 0 : ticks.size - found.length;
  const [only] = runs.length === 1 ? runs : [];
  // A group is compared whole, also if the search found only some of it.
  const others = page.groups.flatMap(({ ids, found }) =>
    found.every((key) => ticks.has(key)) ? ids : [],
  );
  const matches = new Set(found.map(({ key }) => key));
  const keys = [...new Set([...[...ticks].filter((key) => matches.has(key)), ...others])];
  const [group, lanes] = [address.list("group"), address.text("lanes")];
  const comparison = comparisonOf(
    address,
    ticks.size && !(keys.length > MOST_IDS && found.length === page.matches)
      ? { compare: keys, group }
      : { view: "compare", runs: address.text("q"), status: address.text("status"), group, lanes },
  );
  const compared = ticks.size ? keys.length : page.members || page.matches;

  function selectAll(): void {
    setProblem(undefined);
    source
      .query("search", { ...choiceOf(address, "q"), everyone: true, limit: 1 })
      .then(({ everyone }) => adjust({ tick: everyone?.map(({ key }) => key) }))
      .catch((error: Error) => setProblem(error.message));
  }

  return (
    <div class="controls ticks">
      <button
        type="button"
        title="All that the search finds, on every page"
        disabled={found.length === page.matches}
        onClick={selectAll}
      >
        Select all
      </button>
      {ticks.size > 0 && (
        <>
          <button type="button" onClick={() => adjust({ tick: null })}>
            Clear
          </button>
          <span class="quiet" role="status">
            {format.count(ticks.size)} ticked
            {hidden > 0 && `; ${format.count(hidden)} not in this search, and left alone`}
          </span>
        </>
      )}
      {problem && <span class="bad">{problem}</span>}
      <div class="controls">
        {compared > 1 && (
          <a class="button primary" {...linkTo(comparison)}>
            Compare {!ticks.size && "all "}
            {format.count(compared)} {lanes ? "lanes" : "runs"}
          </a>
        )}
        {edits && ticks.size > 0 && runs.length === found.length && (
          <>
            {only && <Rename run={only} edits={edits} onDone={onChanged} />}
            <Tag {...{ runs, edits }} onDone={onChanged} />
            <Delete
              {...{ runs, edits }}
              onDeleted={(ids) => {
                adjust({ tick: [...ticks].filter((id) => !ids.includes(id)) });
                onChanged();
              }}
            />
          </>
        )}
      </div>
    </div>
  );
}
