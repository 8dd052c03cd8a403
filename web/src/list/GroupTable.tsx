import { Address, linkTo } from "../address";
import type { ListColumn, RunGroup, Status } from "../api";
import * as format from "../format";
import { StatusBadge } from "../parts/Notice";
import { SortHeader } from "../parts/SortHeader";
import { digitsFor, Headers, Value } from "./cells";
import { Tick } from "./Ticks";

interface Props {
  groups: RunGroup[];
  columns: ListColumn[];
  order: string;
  stale: boolean;
  ticks: Set<string>;
}

export function GroupTable({ groups, columns, order, stale, ticks }: Props) {
  return (
    <table class="runs groups" aria-label="Groups" aria-busy={stale}>
      <thead>
        <tr>
          <td class="tick" />
          <SortHeader name="runs" text="Runs" order={order} falls paged />
          <th scope="col" class="optional">
            Status
          </th>
          <Headers {...{ columns, order }} />
        </tr>
      </thead>
      <tbody>
        {groups.map((group) => (
          <tr key={group.key} class={group.ids.every((id) => ticks.has(id)) ? "chosen" : undefined}>
            <Tick label={group.label} ids={group.ids} ticks={ticks} />
            <td class="who">
              <RunsOf group={group} />
            </td>
            <td class="state">
              <Statuses group={group} />
            </td>
            <GroupValues {...{ group, groups, columns }} />
          </tr>
        ))}
      </tbody>
    </table>
  );
}

export const RunsOf = ({ group: { ids, names } }: { group: RunGroup }) => (
  <>
    <a title="Compare them" {...linkTo(new Address().with({ compare: ids }))}>
      {format.plural(ids.length, "run")}
    </a>{" "}
    <bdi class="quiet">
      {names.slice(0, 2).join(", ")}
      {names.length > 2 && ", …"}
    </bdi>
  </>
);

export function Statuses({ group }: { group: RunGroup }) {
  const counts = Object.entries(group.statuses).sort() as [Status, number][];
  return (
    <>
      {counts.map(([status, count]) => (
        <span key={status} class="tally">
          <StatusBadge status={status} />
          {counts.length > 1 && <span class="quiet"> {count}</span>}
        </span>
      ))}
    </>
  );
}

const known = new WeakMap<RunGroup[], Map<string, number>>();

/** `groups` are all the rows of its table. */
export function GroupValues(props: Pick<Props, "groups" | "columns"> & { group: RunGroup }) {
  const { group, groups, columns } = props;
  const digits =
    known.get(groups) ?? digitsFor(columns, (key) => groups.map((g) => g.spreads[key]?.mean));
  known.set(groups, digits);
  return (
    <>
      {columns.map((column) => (
        <Value
          key={column.key}
          column={column}
          cell={group.cells[column.key]}
          spread={group.spreads[column.key]}
          runs={group.ids.length}
          digits={digits.get(column.key)}
        />
      ))}
    </>
  );
}
