import { Address, adjust } from "../address";
import type { FoundRun, ListColumn, Listing, Report } from "../api";
import * as format from "../format";
import { SortHeader } from "../parts/controls";
import { StatusBadge } from "../parts/notices";
import { fraction, furthestBehind, Meter } from "../parts/progress";
import { tagSearch } from "../parts/tags";
import { evidenceOf, runPage } from "../run/views";
import { digitsFor, Headers, Value } from "./cells";
import { pageOf } from "./choice";
import { TickBox } from "./Ticks";

interface Props {
  page: Listing;
  order: string;
  stale: boolean;
  ticks: Set<string>;
}

export function RunTable({ page, order, stale, ticks }: Props) {
  const { runs, columns } = page;
  const sorts = { order, paged: true };
  const digits = digitsFor(columns, (key) => runs.map(({ cells }) => cells[key]?.text));
  const bars = runs.some(({ progress }) => Object.keys(progress).length);
  return (
    <table class="runs stacking" aria-label="Runs" aria-busy={stale}>
      <thead>
        <tr>
          <td class="tick" />
          <SortHeader name="name" text="Name" {...sorts} />
          <SortHeader name="status" text="Status" {...sorts} />
          <Headers {...{ columns, order }} />
          <th scope="col" class="optional">
            Health
          </th>
          {bars && (
            <th scope="col" class="optional">
              Progress
            </th>
          )}
          <SortHeader name="started" text="Started" falls {...sorts} />
          <SortHeader name="duration" text="Duration" class="figure optional" falls {...sorts} />
          <SortHeader name="rows" text="Rows" class="figure optional" falls {...sorts} />
        </tr>
      </thead>
      <tbody>
        {runs.map((run) => (
          <Row
            key={run.key}
            {...{ run, columns, digits, bars, ticks }}
            report={page.health[run.id]}
          />
        ))}
      </tbody>
    </table>
  );
}

interface RowProps {
  run: FoundRun;
  columns: ListColumn[];
  digits: Map<string, number>;
  bars: boolean;
  report?: Report;
  ticks: Set<string>;
}

function Row({ run, columns, digits, bars, report, ticks }: RowProps) {
  const bar = furthestBehind(Object.values(run.progress));
  const isLane = run.chain !== null;
  return (
    <tr class={ticks.has(run.key) ? "chosen" : undefined}>
      <TickBox
        label={isLane ? `${run.name} ${run.lane_name}` : run.name}
        ids={[run.key]}
        ticks={ticks}
      />
      <td class="who">
        <span class="name">
          <a href={pageOf(run.key)}>
            <bdi>{run.name}</bdi>
          </a>
          {run.dropped > 0 && <span class="bad"> · {format.count(run.dropped)} dropped</span>}
        </span>
        {run.lanes !== null && (
          <span class="quiet lanes">
            {isLane ? (
              `lane ${run.chain}`
            ) : (
              <button
                type="button"
                class="switch"
                title="List its lanes"
                onClick={() => adjust({ lanes: 1, q: `id=${run.id}`, offset: null })}
              >
                {format.plural(run.lanes, "lane")}
              </button>
            )}
            {!isLane && run.lane_name && <bdi> best: {run.lane_name}</bdi>}
          </span>
        )}
        {run.tags.map((tag) => (
          <button
            type="button"
            key={tag}
            class="tag"
            title="Find the runs with this tag"
            onClick={() => adjust({ q: tagSearch(tag), offset: null })}
          >
            <bdi>{tag}</bdi>
          </button>
        ))}
        {run.note && (
          <bdi class="quiet remark" title={run.note}>
            {run.note}
          </bdi>
        )}
      </td>
      <td class="state">
        <StatusBadge status={run.status} />
      </td>
      {columns.map((column) => (
        <Value
          key={column.key}
          column={column}
          cell={run.cells[column.key]}
          digits={digits.get(column.key)}
        />
      ))}
      <td class="findings">
        <div>
          {run.trouble && <span class="bad">cannot be read or written</span>}
          {(!run.trouble || !!report?.findings.length) && (
            <ListedHealth id={run.id} report={report} />
          )}
        </div>
      </td>
      {bars && (
        <td class="optional">
          {bar && (
            <span class="meter">
              {bar.done !== bar.total && <Meter {...bar} />}
              {fraction(bar)}
            </span>
          )}
        </td>
      )}
      <td class="quiet optional">{run.started > 0 && format.date(run.started)}</td>
      <td class="figure optional">{format.duration(run.updated - run.started)}</td>
      <td class="figure optional">{format.count(run.rows)}</td>
    </tr>
  );
}

const FINDINGS_SHOWN = 3;

/** A run's health, in one line of the list. */
function ListedHealth({ id, report }: { id: string; report?: Report }) {
  if (!report || !(report.complete || report.findings.length)) {
    return <span class="quiet">checking…</span>;
  }
  const { verdict, findings, judged, unjudged, outlooks, muted } = report;
  const outlook = outlooks.find(({ on_course }) => on_course === false) ?? outlooks[0];
  const course = outlook && outlook.on_course !== null ? outlook : undefined;
  const reason =
    verdict === "ok" ? report.well.join(" ") || `judged: ${judged.join("; ")}` : unjudged.join(" ");
  return (
    <>
      {findings.slice(0, FINDINGS_SHOWN).map((finding) => (
        <a
          key={finding.text}
          class={`finding ${finding.severity}`}
          title={finding.text}
          href={runPage(id) + evidenceOf(new Address(), finding).fragment}
        >
          {finding.title}
        </a>
      ))}
      {findings.length > FINDINGS_SHOWN && (
        <span class="quiet">+{findings.length - FINDINGS_SHOWN}</span>
      )}
      {verdict === "ok" && <span class="well">ok</span>}
      {verdict === "not_judged" && <span>not judged</span>}
      {muted.length > 0 && <span class="quiet aside">{muted.length} muted</span>}
      {course && verdict !== "problems" && (
        <span class={course.on_course ? "quiet aside" : "warn aside"} title={course.text}>
          {course.on_course ? "on course" : "not on course"}
        </span>
      )}
      {findings.length === 0 && (
        <span class="quiet aside reason" title={reason}>
          {reason}
        </span>
      )}
    </>
  );
}
