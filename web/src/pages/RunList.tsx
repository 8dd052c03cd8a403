import { useState } from "preact/hooks";
import { useMayWrite } from "../access";
import { Address, adjust, linkTo, useAddress } from "../address";
import { type Listing, Refusal, type Report, type RunSummary, runPage, withQuery } from "../api";
import { useFetched } from "../fetched";
import * as format from "../format";
import { Delete, Rename } from "../parts/Actions";
import { fraction, furthestBehind, Meter } from "../parts/Bars";
import { Choice } from "../parts/Choice";
import { FirstRun } from "../parts/FirstRun";
import { Disconnected, Notice, StatusBadge } from "../parts/Notice";
import { Pager } from "../parts/Pager";
import { SortHeader } from "../parts/SortHeader";
import { Search } from "../parts/Toolbar";
import { MOST_RUNS } from "./Comparison";
import { ListedHealth } from "./ListedHealth";

const PAGE_RUNS = 50;
const REFRESH_MS = 1000;
const STATUSES = ["running", "finished", "failed", "stopped", "lost"];

export function RunList() {
  const address = useAddress();
  const mayWrite = useMayWrite();
  const [chosen, setChosen] = useState<RunSummary[]>([]);
  const [changes, setChanges] = useState(0);
  const status = address.text("status") ?? "";
  const order = address.text("order") ?? "-started";
  const [offset = 0] = address.indices("offset") ?? [];
  const query = `${status && `status=${status} `}${address.text("q") ?? ""}`;
  const path = withQuery("api/search", { query, order, offset, limit: PAGE_RUNS });
  const { data: page, error, stale } = useFetched<Listing>(path, () => REFRESH_MS, changes);

  function drop(id: string): void {
    setChosen((runs) => runs.filter((run) => run.id !== id));
    setChanges((count) => count + 1);
  }

  const trouble =
    error && (error instanceof Refusal ? <Notice bad>{error.message}</Notice> : <Disconnected />);
  if (!page) return trouble || <p class="quiet">Loading…</p>;
  if (!page.total) return trouble || <FirstRun />;
  const [only] = chosen.length === 1 ? chosen : [];
  const comparison = new Address().with({ compare: chosen.map((run) => run.id) });
  return (
    <>
      {trouble}
      <header class="heading">
        <h1>Runs</h1>
        <span class="quiet matches">
          {page.matches < page.total && `${format.count(page.matches)} of `}
          {format.count(page.total)}
        </span>
      </header>
      <div class="controls finder">
        <Search label="Search runs" placeholder="Search by name or config: adam lr<1e-3" />
        <Choice
          label="Status"
          value={status}
          options={[["", "any"], ...STATUSES.map((name) => [name, name] as const)]}
          onValue={(status) => adjust({ status, offset: null })}
        />
        <div class="controls">
          {chosen.length < 2 || chosen.length > MOST_RUNS ? (
            <span class="quiet">Tick 2 to {MOST_RUNS} runs to compare them</span>
          ) : (
            <a class="button primary" {...linkTo(comparison)}>
              Compare {chosen.length} runs
            </a>
          )}
          {mayWrite && only && <Rename run={only} onDone={() => drop(only.id)} />}
          {mayWrite && chosen.length > 0 && <Delete runs={chosen} onDeleted={drop} />}
        </div>
      </div>
      <div class="sheet">
        <table class="runs" aria-label="Runs" aria-busy={stale}>
          <Head columns={page.columns.map(({ key }) => key)} order={order} />
          <tbody>
            {page.runs.map((run) => (
              <Row
                key={run.id}
                {...{
                  run,
                  columns: page.columns.map(({ key }) => key),
                  report: page.health[run.id],
                }}
                ticked={chosen.some(({ id }) => id === run.id)}
                onTick={(on) =>
                  setChosen(on ? [...chosen, run] : chosen.filter(({ id }) => id !== run.id))
                }
              />
            ))}
          </tbody>
        </table>
        {!page.matches && <p class="blank">No run matches. Take a word or the status away.</p>}
      </div>
      <Pager offset={offset} length={PAGE_RUNS} total={page.matches} />
    </>
  );
}

function Head({ columns, order }: { columns: string[]; order: string }) {
  const sorts = { order, paged: true };
  return (
    <thead>
      <tr>
        <td />
        <SortHeader name="name" text="Name" {...sorts} />
        <SortHeader name="status" text="Status" {...sorts} />
        <th scope="col">Health</th>
        <th scope="col" class="optional">
          Progress
        </th>
        {columns.map((name) => (
          <SortHeader
            key={name}
            name={name}
            text={name.replace(/^config\.|\.last$/g, "")}
            class="optional setting"
            {...sorts}
          />
        ))}
        <SortHeader name="rows" text="Rows" class="figure optional" falls {...sorts} />
        <SortHeader name="duration" text="Duration" class="figure optional" falls {...sorts} />
        <SortHeader name="started" text="Started" class="optional" falls {...sorts} />
      </tr>
    </thead>
  );
}

interface RowProps {
  run: Listing["runs"][number];
  columns: string[];
  report?: Report;
  ticked: boolean;
  onTick(on: boolean): void;
}

function Row({ run, columns, report, ticked, onTick }: RowProps) {
  const bar = furthestBehind(Object.values(run.progress));
  return (
    <tr class={ticked ? "chosen" : undefined}>
      <td class="tick">
        <input
          type="checkbox"
          aria-label={`Choose ${run.name}`}
          checked={ticked}
          onChange={({ currentTarget }) => onTick(currentTarget.checked)}
        />
      </td>
      <td class="name">
        <a href={runPage(run.id)}>
          <bdi>{run.name}</bdi>
        </a>
        {run.dropped > 0 && <span class="bad"> · {format.count(run.dropped)} dropped</span>}
      </td>
      <td>
        <StatusBadge status={run.status} />
      </td>
      <td class="findings">
        <div>
          {run.trouble && <span class="bad">cannot be read or written</span>}
          {(!run.trouble || !!report?.findings.length) && (
            <ListedHealth id={run.id} report={report} />
          )}
        </div>
      </td>
      <td class="optional">
        {bar && (
          <span class="meter">
            <Meter {...bar} />
            {fraction(bar)}
          </span>
        )}
      </td>
      {columns.map((name) => (
        <td key={name} class="optional setting">
          <bdi>{run.cells[name]?.text}</bdi>
        </td>
      ))}
      <td class="figure optional">{format.count(run.rows)}</td>
      <td class="figure optional">{format.duration(run.updated - run.started)}</td>
      <td class="quiet optional">{run.started > 0 && format.date(run.started)}</td>
    </tr>
  );
}
