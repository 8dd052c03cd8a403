// The table of a sampler's chains.

import type { ChainRow, ChainTable } from "../api";
import { chainColour } from "../chains";
import * as format from "../format";
import { cssColour } from "../theme";

function time(seconds: number): string {
  const [factor, unit] = seconds >= 1 ? [1, "s"] : seconds >= 1e-3 ? [1e3, "ms"] : [1e6, "µs"];
  return `${format.number(seconds * factor, 3)} ${unit}`;
}

const COLUMNS: [keyof ChainRow, text: string, title: string, show: (value: number) => string][] = [
  ["step_size", "Step size", "The latest", (value) => format.number(value, 3)],
  [
    "gradients",
    "Gradients/draw",
    "The mean for each iteration",
    (value) => format.number(value, 3),
  ],
  ["seconds", "Time/draw", "The mean for each iteration", time],
  ["divergences", "Divergences", "In these iterations", format.count],
];

export function Chains({ table: { rows, chains } }: { table: ChainTable }) {
  const columns = COLUMNS.filter(([key]) => rows.some((row) => row[key] !== null));
  return (
    <div class="sheet chains">
      <table aria-label="Chains">
        <thead>
          <tr>
            <th scope="col">
              Chain{chains > rows.length && `: the first ${rows.length} of ${format.count(chains)}`}
            </th>
            <th scope="col" class="figure">
              Iterations
            </th>
            {columns.map(([key, text, title]) => (
              <th key={key} scope="col" class="figure" title={title}>
                {text}
              </th>
            ))}
          </tr>
        </thead>
        <tbody>
          {rows.map((row) => (
            <tr key={row.chain}>
              <th scope="row">
                <i class="swatch" style={{ background: cssColour(chainColour(row.chain)) }} />
                <bdi>{row.name}</bdi>
                {row.warming_up && <span class="quiet"> · warm-up</span>}
              </th>
              <td class="figure">{format.count(row.iterations)}</td>
              {columns.map(([key, , , show]) => {
                const value = row[key] as number | null;
                const fails = key === "divergences" && value && !row.warming_up;
                return (
                  <td key={key} class={fails ? "figure fails" : "figure"}>
                    {value === null ? "–" : show(value)}
                  </td>
                );
              })}
            </tr>
          ))}
        </tbody>
      </table>
    </div>
  );
}
