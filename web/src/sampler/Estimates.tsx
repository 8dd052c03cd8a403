import { useMemo } from "preact/hooks";
import { useAddress } from "../address";
import type { Estimate, Table } from "../api";
import * as format from "../format";
import { matching, naturally } from "../leaves";
import { SortHeader } from "../parts/SortHeader";

const rounded = (value: number) => format.count(Math.round(value));
type Figure = Exclude<keyof Estimate, "name" | "leaf" | "element">;

const COLUMNS: [Figure, text: string, title: string, show?: (value: number) => string][] = [
  ["mean", "Mean", "Mean of all draws"],
  ["sd", "SD", "Standard deviation"],
  ["q5", "5%", "5% quantile"],
  ["q50", "50%", "Median"],
  ["q95", "95%", "95% quantile"],
  ["mcse", "MCSE", "Monte Carlo standard error of the mean", (value) => format.number(value, 2)],
  [
    "r_hat",
    "R-hat",
    "Rank-normalised split R-hat",
    (v) => (v < 100 ? v.toFixed(3) : format.number(v, 3)),
  ],
  ["ess_bulk", "Bulk ESS", "Effective sample size of the bulk", rounded],
  ["ess_tail", "Tail ESS", "Effective sample size of the 5% and 95% quantiles", rounded],
  [
    "ess_per_second",
    "ESS/s",
    "Bulk ESS for each second of sampling",
    (v) => (v < 100 ? format.number(v, 3) : rounded(v)),
  ],
];

interface Props {
  table: Table;
  chosen?: Estimate;
  busy: boolean;
  onChoose(estimate: Estimate): void;
}

export function Estimates({ table, chosen, busy, onChoose }: Props) {
  const address = useAddress();
  const [order, query] = [address.text("order") ?? "", address.text("q") ?? ""];
  const fails = (figure: Figure, value: number) =>
    figure === "r_hat"
      ? value > table.highest_r_hat
      : /bulk|tail/.test(figure) && value < table.enough_ess;

  // Hundreds of rows, which change far less often than the page around them.
  const rows = useMemo(() => {
    const named = table.estimates.map((estimate) => ({ estimate, fullName: estimate.name }));
    const estimates = matching(named, query).map(({ estimate }) => estimate);
    return sorted(estimates, order).map((estimate) => (
      <tr
        key={`${estimate.leaf} ${estimate.element}`}
        class={estimate === chosen ? "chosen" : undefined}
      >
        <th scope="row">
          <button
            type="button"
            aria-pressed={estimate === chosen}
            onClick={() => onChoose(estimate)}
          >
            <bdi>{estimate.name}</bdi>
          </button>
        </th>
        {COLUMNS.map(([figure, , , show = format.number]) => {
          const value = estimate[figure];
          return (
            <td
              key={figure}
              class={value !== null && fails(figure, value) ? "figure fails" : "figure"}
            >
              {value === null ? "–" : show(value)}
            </td>
          );
        })}
      </tr>
    ));
  }, [table, order, query, chosen]);

  return (
    <div class="sheet estimates">
      <table aria-label="Estimates" aria-busy={busy}>
        <thead>
          <tr>
            <SortHeader name="name" text="Element" order={order} />
            {COLUMNS.map(([name, text, title]) => (
              <SortHeader
                key={name}
                class="figure"
                falls={name === "r_hat"}
                {...{ name, text, title, order }}
              />
            ))}
          </tr>
        </thead>
        <tbody>{rows}</tbody>
      </table>
    </div>
  );
}

/** What could not be estimated comes last either way. */
function sorted(estimates: Estimate[], order: string): Estimate[] {
  const [key, sign] = order.startsWith("-") ? [order.slice(1), -1] : [order, 1];
  if (key === "name") return estimates.toSorted((a, b) => sign * naturally(a.name, b.name));
  const figure = COLUMNS.find(([name]) => name === key)?.[0];
  if (!figure) return estimates;
  return estimates.toSorted((a, b) => {
    const [x, y] = [a[figure], b[figure]];
    return x === null || y === null ? +(x === null) - +(y === null) : sign * (x - y);
  });
}
