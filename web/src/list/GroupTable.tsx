import { linkTo, useAddress } from "../address";
import type { ListColumn, RunGroup, Status } from "../api";
import * as format from "../format";
import { SortHeader } from "../parts/controls";
import { StatusBadge } from "../parts/notices";
import { digitsFor, Headers, Value } from "./cells";
import { comparisonOf, nounOf } from "./choice";
import { TickBox } from "./Ticks";

interface Props {
  groups: RunGroup[];
  columns: ListColumn[];
  order: string;
  stale: boolean;
  ticks: Set<string>;
}

export const MEANS = "Each result is the mean of a group's runs, with the least and the greatest.";

export function GroupTable({ groups, columns, order, stale, ticks }: Props) {
  return (
    <table class="runs groups stacking of-groups" aria-label="Groups" aria-busy={stale}>
      <thead>
        <tr>
          <td class="tick" />
          <SortHeader name="runs" text="Runs" order={order} falls paged />
          <GroupHeaders {...{ columns, order }} />
        </tr>
      </thead>
      <tbody>
        {groups.map((group) => (
          <tr
            key={group.key}
            class={group.found.every((id) => ticks.has(id)) ? "chosen" : undefined}
          >
            <TickBox label={group.label} ids={group.found} ticks={ticks} />
            <td class="who">
              <RunsOf group={group} />
            </td>
            <GroupCells {...{ group, groups, columns }} />
          </tr>
        ))}
      </tbody>
    </table>
  );
}

export const GroupHeaders = (props: Pick<Props, "columns" | "order">) => (
  <>
    <th scope="col" class="optional">
      Status
    </th>
    <Headers {...props} />
  </>
);

export const RunsOf = ({ group: { ids, found, names } }: { group: RunGroup }) => (
  <>
    <a
      class="members"
      title="Compare them"
      {...linkTo(comparisonOf(useAddress(), { compare: ids }))}
    >
      {format.plural(ids.length, nounOf(ids))}
    </a>{" "}
    {found.length < ids.length && (
      <span class="warn" title="The figures are of all of them">
        {format.count(found.length)} found{" "}
      </span>
    )}
    <bdi class="quiet">
      {names.slice(0, 2).join(", ")}
      {names.length > 2 && ", …"}
    </bdi>
  </>
);

function Statuses({ group }: { group: RunGroup }) {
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
export function GroupCells(props: Pick<Props, "groups" | "columns"> & { group: RunGroup }) {
  const { group, groups, columns } = props;
  const digits =
    known.get(groups) ?? digitsFor(columns, (key) => groups.map((g) => g.spreads[key]?.mean));
  known.set(groups, digits);
  return (
    <>
      <td class="state">
        <Statuses group={group} />
      </td>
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
