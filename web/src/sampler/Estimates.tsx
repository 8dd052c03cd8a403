// The table of estimates, and the note on which draws it has.

import { useMemo } from "preact/hooks";
import { type Address, adjust, useAddress } from "../address";
import type { ChainRanges, Estimate, Ragged, Selection, Table } from "../api";
import { countChains } from "../chains";
import { EVIDENCE } from "../evidence";
import * as format from "../format";
import { SortHeader } from "../parts/controls";

/** As findings do, so that an ESS just short of enough never shows as enough. */
const roundedDown = (value: number) => format.count(Math.floor(value));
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
  ["ess_bulk", "Bulk ESS", "Effective sample size of the bulk", roundedDown],
  ["ess_tail", "Tail ESS", "Effective sample size of the 5% and 95% quantiles", roundedDown],
  [
    "ess_per_second",
    "ESS/s",
    "Bulk ESS for each second of sampling",
    (v) => (v < 100 ? format.number(v, 3) : roundedDown(v)),
  ],
  ["ess_per_gradient", "ESS/grad", "Bulk ESS for each gradient", (v) => format.number(v, 2)],
];
const LOCATIONS: Figure[] = ["mean", "q5", "q50", "q95"];
/** Particles have no MCSE, and are given the digits of so many independent draws. */
const USUAL_ESS = 1000;

/** A location's digits follow the Monte Carlo error. */
export function shown(estimate: Estimate | undefined, figure: Figure): string {
  const value = estimate?.[figure] ?? null;
  if (!estimate || value === null) return "–";
  const { mcse, sd } = estimate;
  if (LOCATIONS.includes(figure))
    return format.estimate(value, mcse ?? (sd ?? 0) / Math.sqrt(USUAL_ESS));
  return (COLUMNS.find(([name]) => name === figure)?.[3] ?? format.number)(value);
}

export const failing = (table: Table, figure: Figure, value: number) =>
  figure === "r_hat"
    ? value > table.highest_r_hat
    : /bulk|tail/.test(figure) && value < table.enough_ess;

/** The address's, if it names a column. */
export function orderOf(address: Address): string | undefined {
  const order = address.text("order");
  const names = ["name", ...COLUMNS.map(([name]) => name)];
  return names.includes(order?.replace(/^-/, "") ?? "") ? order : undefined;
}

/** The column in which a finding of this kind shows. */
function columnOf(kind: string, { ess_bulk, ess_tail }: Estimate): Figure | "name" {
  if (kind === "ess") return (ess_tail ?? Number.NaN) < (ess_bulk ?? 0) ? "ess_tail" : "ess_bulk";
  return kind.endsWith("r_hat") ? "r_hat" : "name";
}

interface Props {
  table: Table;
  chosen?: Estimate;
  busy: boolean;
  onChoose(estimate: Estimate): void;
}

export function Estimates({ table, chosen, busy, onChoose }: Props) {
  const address = useAddress();
  const order = orderOf(address) ?? "";
  const mark = address.text("mark");
  const marked =
    chosen && mark && !["trace", "pairs", "energy"].includes(mark) && columnOf(mark, chosen);
  const hasGradients = table.estimates.some(({ ess_per_gradient }) => ess_per_gradient !== null);
  const columns = COLUMNS.filter(([name]) => hasGradients || name !== "ess_per_gradient");

  // Hundreds of rows, which change far less often than the page around them.
  const rows = useMemo(() => {
    const evidence = (estimate: Estimate, column: string) =>
      estimate === chosen && column === marked ? EVIDENCE : "";
    return table.estimates.map((estimate) => (
      <tr
        key={`${estimate.leaf} ${estimate.element}`}
        class={estimate === chosen ? "chosen" : undefined}
      >
        <th scope="row" class={evidence(estimate, "name")}>
          <button
            type="button"
            aria-pressed={estimate === chosen}
            onClick={() => onChoose(estimate)}
          >
            <bdi title={estimate.name}>{estimate.name}</bdi>
          </button>
        </th>
        {columns.map(([figure]) => {
          const value = estimate[figure];
          const fails = value !== null && failing(table, figure, value) ? "fails" : "";
          return (
            <td key={figure} class={`figure ${fails} ${evidence(estimate, figure)}`}>
              {shown(estimate, figure)}
            </td>
          );
        })}
      </tr>
    ));
  }, [table, chosen, marked]);

  return (
    <div class="sheet estimates">
      <table aria-label="Estimates" aria-busy={busy}>
        <thead>
          <tr>
            <SortHeader name="name" text="Element" order={order} paged />
            {columns.map(([name, text, title]) => (
              <SortHeader
                key={name}
                class="figure"
                paged
                falls={name === "r_hat"}
                title={name === "r_hat" && table.nested ? "Nested R-hat, for many chains" : title}
                {...{ name, text, order }}
              />
            ))}
          </tr>
        </thead>
        <tbody>{rows}</tbody>
      </table>
    </div>
  );
}

interface RaggedProps {
  ragged: Ragged;
  /** Whether the table is of all the chains, and not only of the longest. */
  all: boolean;
  thinned: boolean;
  warmup?: number;
}

const LISTED = 8;

/** As Python writes them. */
function listOf(ranges: ChainRanges): string {
  const items = ranges.flatMap<string | number>(([first, last]) =>
    last - first < LISTED
      ? Array.from({ length: last - first + 1 }, (_, at) => first + at)
      : `*range(${first}, ${last + 1})`,
  );
  return `[${items.join(", ")}]`;
}

/** Says which of the two sets of draws the table has, and how to get either here or in Python. */
export function RaggedChains({ ragged, all, thinned, warmup }: RaggedProps) {
  const size = ({ chains, draws }: Selection) =>
    format.plural(countChains(chains), "chain") +
    (thinned ? "" : ` × ${format.plural(draws, "draw")}`);
  const cut = warmup === undefined ? "" : `, warmup=${warmup}`;
  const short = countChains(ragged.all.chains) - countChains(ragged.longest.chains);
  return (
    <p class="ragged">
      <span>
        {all
          ? "Every chain is cut to the shortest. "
          : `${format.plural(short, "short chain")} ${short > 1 ? "are" : "is"} left out. `}
        {ragged.all.same_steps && (
          <>
            <code>to_arviz(…{cut})</code> takes {size(ragged.all)}.{" "}
          </>
        )}
        {ragged.longest.same_steps && (
          <>
            <code>
              to_arviz(…{cut}, chains={listOf(ragged.longest.chains)})
            </code>{" "}
            takes {size(ragged.longest)}.
          </>
        )}
      </span>
      <button type="button" onClick={() => adjust({ chains: all ? null : "all" })}>
        Use {size(all ? ragged.longest : ragged.all)}
      </button>
    </p>
  );
}
