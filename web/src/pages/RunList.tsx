import { useEffect, useState } from "preact/hooks";
import { Address, adjust, linkTo, useAddress } from "../address";
import { useQuery } from "../data/hooks";
import * as format from "../format";
import { choiceOf } from "../list/choice";
import { FirstRun } from "../list/FirstRun";
import { GroupTable, MEANS } from "../list/GroupTable";
import { ColumnChoice, Grouping } from "../list/Pickers";
import { RunTable } from "../list/RunTable";
import { TickBar } from "../list/Ticks";
import { Choice, Pager, Search } from "../parts/controls";
import { Undo } from "../parts/deletions";
import { Notice, QueryError } from "../parts/notices";

const PAGE_RUNS = 50;
const REFRESH_MS = 1000;
const STATUSES = ["running", "finished", "failed", "stopped", "lost"];

const noMatch = (unmet: string[]) =>
  unmet.length
    ? `No run matches ${unmet.join(", or ")}. Change that, or take it away.`
    : "No run matches all of that. Take a term or the status away.";

export function RunList() {
  const address = useAddress();
  const [changes, setChanges] = useState(0);
  const onChanged = () => setChanges((count) => count + 1);
  const order = address.text("order") ?? "-started";
  const [offset = 0] = address.indices("offset") ?? [];
  const ticks = new Set(address.list("tick"));
  const params = {
    ...{ ...choiceOf(address, "q"), order, offset, limit: PAGE_RUNS },
    column: address.list("column"),
    group: address.list("group"),
    everyone: ticks.size > 0 || undefined,
  };
  const { data: page, error, stale } = useQuery("search", params, () => REFRESH_MS, changes);
  const rows = page && !stale && !page.problem ? page.group_count || page.matches : undefined;
  useEffect(() => {
    // The runs of the last page may have been deleted.
    if (rows !== undefined && offset && offset >= rows)
      adjust({ offset: Math.max(Math.ceil(rows / PAGE_RUNS) - 1, 0) * PAGE_RUNS || null });
  }, [rows, offset]);

  if (!page) return error ? <QueryError error={error} /> : <p class="quiet">Loading…</p>;
  const { groups, columns } = page;
  const bin = <a {...linkTo(new Address().with({ view: "bin" }))}>Bin</a>;
  if (!page.total) {
    return (
      <>
        {error ? <QueryError error={error} /> : <FirstRun />}
        <p class="pager">{bin}</p>
        <Undo onChanged={onChanged} />
      </>
    );
  }
  return (
    <>
      <QueryError error={error} />
      <header class="heading">
        <h1>Runs</h1>
        <span class="quiet matches">
          {page.matches < page.total && `${format.count(page.matches)} of `}
          {format.count(page.total)}
          {page.group_count > 0 && ` in ${format.plural(page.group_count, "group")}`}
        </span>
        <span class="trailing">{bin}</span>
      </header>
      <div class="controls finder">
        <Search label="Search runs" placeholder="Search: adam lr<1e-3 loss.min<0.1 tag=best" />
        <Choice
          label="Status"
          value={address.text("status") ?? ""}
          options={[["", "any"], ...STATUSES.map((name) => [name, name] as const)]}
          onValue={(status) => adjust({ status, offset: null })}
        />
        <Grouping differing={page.differing} />
        {page.sweeps && (
          <button
            type="button"
            title="List each lane of a sweep under vmap as a run of its own"
            aria-pressed={!!params.by_chain}
            onClick={() => adjust({ lanes: params.by_chain ? null : 1, offset: null })}
          >
            Lanes
          </button>
        )}
        <ColumnChoice page={page} />
      </div>
      <TickBar {...{ page, stale, ticks, onChanged }} />
      {page.unknown > 0 && (
        <Notice>
          Working out the results of {format.plural(page.unknown, "run")}. Until then, searches and
          orders by a result pass over {page.unknown > 1 ? "them" : "it"}.
        </Notice>
      )}
      <div class="sheet listing">
        {page.group_count > 0 ? (
          <GroupTable {...{ groups, columns, order, stale, ticks }} />
        ) : (
          <RunTable {...{ page, order, stale, ticks }} />
        )}
        {!page.matches && (
          <p class={page.problem ? "blank bad" : "blank"} role="status">
            {page.problem ?? noMatch(page.unmet)}
          </p>
        )}
      </div>
      {page.group_count > 0 && <p class="note">{MEANS}</p>}
      <Pager offset={offset} length={PAGE_RUNS} total={page.group_count || page.matches} />
      <Undo onChanged={onChanged} />
    </>
  );
}
