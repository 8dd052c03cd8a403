// A logged table, which is sorted and paged in the browser.

import { useMemo } from "preact/hooks";
import { useKeyedAddress, useKeyedField } from "../address";
import * as format from "../format";
import { naturally } from "../leaves";
import { Pager, SortHeader } from "../parts/controls";

const PAGE_ROWS = 20;

type Cell = string | number | bigint | boolean | null;

/** An integer beyond 2⁵³ keeps its digits. */
function exactly(_: string, value: unknown, parsed?: { source?: string }) {
  const digits = typeof value === "number" && !Number.isSafeInteger(value) && parsed?.source;
  return digits && /^-?\d+$/.test(digits) ? BigInt(digits) : value;
}

function tableOf(json: string): { columns: string[]; data: Cell[][] } | undefined {
  try {
    const { columns, data } = JSON.parse(json, /[^.\d]\d{16}/.test(json) ? exactly : undefined);
    return data.every(Array.isArray) ? { columns: columns.map(String), data } : undefined;
  } catch {
    return undefined;
  }
}

function numberOf(cell: Cell | undefined): number | bigint | undefined {
  if (cell === "Infinity" || cell === "-Infinity") return Number(cell);
  return typeof cell === "number" || typeof cell === "bigint" ? cell : undefined;
}

/** Numbers come before texts. */
function compared(a: Cell, b: Cell): number {
  const [x, y] = [numberOf(a), numberOf(b)];
  if (x !== undefined && y !== undefined) return +(x > y) - +(x < y);
  return +(x === undefined) - +(y === undefined) || naturally(String(a), String(b));
}

/** Empty cells come last either way. */
function sorted(rows: Cell[][], column: number, sign: number): Cell[][] {
  return rows.toSorted(({ [column]: a = null }, { [column]: b = null }) =>
    a === null || b === null ? +(a === null) - +(b === null) : sign * compared(a, b),
  );
}

export function SortedTable({ id, label, json }: { id: string; label: string; json: string }) {
  const table = useMemo(() => tableOf(json), [json]);
  const [order = "", setOrder] = useKeyedField("sort", id);
  const [kept, setOffset] = useKeyedAddress("from", id);
  const { columns = [], data = [] } = table ?? {};
  const rows = useMemo(
    () => (order ? sorted(data, Math.abs(+order), order.startsWith("-") ? -1 : 1) : data),
    [table, order],
  );
  const classes = useMemo(
    () =>
      columns.map((_, at) =>
        data.every((row) => row[at] === null || numberOf(row[at]) !== undefined) ? "figure" : "",
      ),
    [table],
  );
  if (!table) return <p class="blank bad">This table cannot be read. Log it again.</p>;
  const lastPage = Math.max(Math.ceil(rows.length / PAGE_ROWS) - 1, 0) * PAGE_ROWS;
  const offset = Math.min(kept.indices("value")?.[0] ?? 0, lastPage);

  function onOrder(order: string): void {
    setOrder(order);
    setOffset(undefined);
  }

  return (
    <>
      <div class="sheet logged">
        <table aria-label={label}>
          <thead>
            <tr>
              {columns.map((text, at) => (
                <SortHeader
                  key={at}
                  name={`${at}`}
                  class={classes[at]}
                  {...{ text, order, onOrder }}
                />
              ))}
            </tr>
          </thead>
          <tbody>
            {rows.slice(offset, offset + PAGE_ROWS).map((row, place) => (
              <tr key={place}>
                {row.map((cell, at) => (
                  <td
                    key={at}
                    class={classes[at]}
                    dir="auto"
                    title={classes[at] && `${cell ?? ""}`}
                  >
                    {typeof cell === "number" && !Number.isInteger(cell)
                      ? format.number(cell)
                      : `${cell ?? "–"}`}
                  </td>
                ))}
              </tr>
            ))}
          </tbody>
        </table>
      </div>
      <Pager {...{ offset }} length={PAGE_ROWS} total={rows.length} onOffset={setOffset} />
    </>
  );
}
