import { useEffect, useState } from "preact/hooks";
import { getJson, type RunSummary, type RunsPage } from "../api";
import * as format from "../format";
import { fraction, Meter } from "../parts/Bars";
import { FirstRun } from "../parts/FirstRun";
import { Disconnected, StatusBadge } from "../parts/Notice";

const PAGE_RUNS = 50;
const REFRESH_MS = 1000;

export function RunList() {
  const [offset, setOffset] = useState(0);
  const [page, setPage] = useState<RunsPage>();
  const [broken, setBroken] = useState(false);

  useEffect(() => {
    let current = true;
    let timer: number | undefined;
    async function refresh() {
      const path = `api/runs?offset=${offset}&limit=${PAGE_RUNS}`;
      const found = await getJson<RunsPage>(path).catch(() => undefined);
      if (!current) return;
      if (found) setPage(found);
      setBroken(!found);
      timer = setTimeout(refresh, REFRESH_MS);
    }
    refresh();
    return () => {
      current = false;
      clearTimeout(timer);
    };
  }, [offset]);

  if (!page) return broken ? <Disconnected /> : <p class="quiet">Loading…</p>;
  return (
    <>
      {broken && <Disconnected />}
      {page.total === 0 ? <FirstRun /> : <Table page={page} />}
      {(offset > 0 || page.next !== null) && (
        <p class="pager">
          <button type="button" disabled={!offset} onClick={() => setOffset(offset - PAGE_RUNS)}>
            Newer
          </button>
          {format.count(offset + 1)} to {format.count(offset + page.runs.length)}
          <button type="button" disabled={!page.next} onClick={() => setOffset(offset + PAGE_RUNS)}>
            Older
          </button>
        </p>
      )}
    </>
  );
}

function Table({ page }: { page: RunsPage }) {
  return (
    <>
      <header class="heading">
        <h1>Runs</h1>
        <span class="quiet">{format.count(page.total)}</span>
      </header>
      <table class="runs">
        <thead>
          <tr>
            <th>Name</th>
            <th>Status</th>
            <th>Progress</th>
            <th class="figure optional">Rows</th>
            <th class="figure optional">Duration</th>
            <th class="optional">Started</th>
          </tr>
        </thead>
        <tbody>
          {page.runs.map((run) => (
            <Row key={run.id} run={run} />
          ))}
        </tbody>
      </table>
    </>
  );
}

function Row({ run }: { run: RunSummary }) {
  const bars = Object.values(run.progress);
  const bar = bars.find(({ done, total }) => done !== total) ?? bars.at(-1);
  return (
    <tr>
      <td class="name">
        <a href={`runs/${encodeURIComponent(run.id)}`}>
          <bdi>{run.name}</bdi>
        </a>
        {run.trouble && <span class="bad"> · cannot be read or written</span>}
        {run.dropped > 0 && <span class="bad"> · {format.count(run.dropped)} dropped</span>}
      </td>
      <td>
        <StatusBadge status={run.status} />
      </td>
      <td>
        {bar && (
          <span class="meter">
            <Meter {...bar} />
            {fraction(bar)}
          </span>
        )}
      </td>
      <td class="figure optional">{format.count(run.rows)}</td>
      <td class="figure optional">{format.duration(run.updated - run.started)}</td>
      <td class="quiet optional">{run.started > 0 && format.date(run.started)}</td>
    </tr>
  );
}
