// The posteriors of several fits, side by side for each parameter.

import { useEffect, useRef, useState } from "preact/hooks";
import { useAddress } from "../address";
import type { Contrast, Estimate, Fit, Table } from "../api";
import { colourAt } from "../chains";
import { useQuery, useSource } from "../data/hooks";
import type { Params, RunChoice } from "../data/source";
import * as format from "../format";
import { ShowMore } from "../parts/controls";
import { Notice } from "../parts/notices";
import { extent } from "../plot/axes";
import { runPage } from "../run/views";
import { failing, shown } from "../sampler/Estimates";
import { cssColour } from "../theme";

const LIVE_MS = 3000;
const PARAMETERS_AT_FIRST = 4;

interface FitTable {
  /** The query that it answers, and how many rows the fit had then. None after a failure. */
  asked?: string;
  table?: Table;
  problem?: string;
}

const keyOf = ({ id, lane }: Fit) => `${id} ${lane}`;

/** One after another, since each is slow work for the server. */
function useTables(fits: Fit[] | undefined, query: string): Map<string, FitTable> {
  const source = useSource();
  const [answers, setAnswers] = useState(new Map<string, FitTable>());
  const wanted = useRef<{ fit: string; params: Params<"estimates">; key: string; asked: string }[]>(
    [],
  );
  const work = useRef({ busy: false, known: answers });
  wanted.current = (fits ?? []).map((fit) => {
    const params = { run: fit.id, folder: fit.folder, lane: fit.lane ?? undefined, query };
    const key = JSON.stringify(params);
    return { fit: keyOf(fit), params, key, asked: `${key} ${fit.rows}` };
  });

  async function catchUp(): Promise<void> {
    const state = work.current;
    const due = () =>
      wanted.current.filter(({ fit, asked }) => state.known.get(fit)?.asked !== asked);
    if (state.busy) return;
    state.busy = true;
    for (let round = due(); round.length; round = due()) {
      for (const { fit, params, key, asked } of round) {
        if (!wanted.current.some((still) => still.key === key)) continue;
        const answer = await source.query("estimates", params).then(
          (table): FitTable => ({ asked, table }),
          (error: Error) => ({ table: state.known.get(fit)?.table, problem: error.message }),
        );
        state.known = new Map(state.known).set(fit, answer);
        setAnswers(state.known);
      }
      if (round.some(({ fit }) => state.known.get(fit)?.problem))
        await new Promise((resume) => setTimeout(resume, LIVE_MS));
    }
    state.busy = false;
  }

  useEffect(() => void catchUp(), [fits, query]);
  useEffect(
    () => () => {
      wanted.current = [];
    },
    [],
  );
  return answers;
}

export function Fits({ contrast, choice }: { contrast: Contrast; choice: RunChoice }) {
  const { groups, rows } = contrast;
  const live = groups.some(({ statuses }) => statuses.running);
  const { data: fits } = useQuery(
    "fits",
    { ...choice, group: undefined },
    () => (live ? LIVE_MS : undefined),
    live || rows,
  );
  const query = useAddress().text("q")?.trim() ?? "";
  const answers = useTables(fits, query);
  if (!fits?.length) return null;

  const places = new Map(groups.flatMap(({ ids }, at) => ids.map((id) => [id, at] as const)));
  const lines = fits
    .map((fit) => ({ fit, place: places.get(fit.id) ?? 0, ...answers.get(keyOf(fit)) }))
    .sort((a, b) => a.place - b.place);
  const counts = new Map<string, number>();
  for (const { name } of lines.flatMap(({ table }) => table?.estimates ?? []))
    counts.set(name, (counts.get(name) ?? 0) + 1);
  const names = [...counts].sort(([, a], [, b]) => b - a).map(([name]) => name);
  const most = Math.max(...lines.map(({ table }) => table?.matches ?? 0));
  const leftOut = new Map(fits.map(({ id, groups_left_out }) => [id, groups_left_out]));
  const unseen = [...leftOut.values()].reduce((a, b) => a + b);
  const waiting = lines.filter(({ asked, table }) => !asked && !table).length;
  return (
    <section aria-label="Fits">
      <h2>Posteriors</h2>
      <p class="note">
        Each bar is the 90% interval, and its dot the median.
        {leftOut.size < places.size &&
          ` ${format.plural(places.size - leftOut.size, "run")} without draws left out.`}
        {unseen > 0 && ` ${format.plural(unseen, "more group")} of lanes left out.`}
        {most > names.length &&
          ` These are ${format.count(names.length)} of ${format.count(most)} elements; search for others.`}
        {waiting > 0 && ` Computing ${format.plural(waiting, "fit")}…`}
        {!waiting && !names.length && (query ? " No element has that name." : " No draws yet.")}
      </p>
      {lines.map(
        ({ fit, problem }) =>
          problem && (
            <Notice key={keyOf(fit)} bad>
              <bdi>{fit.label}</bdi>: {problem}
            </Notice>
          ),
      )}
      <div class="fits">
        <ShowMore items={names} first={PARAMETERS_AT_FIRST} noun="parameters">
          {(name) => <Parameter key={name} {...{ name, lines }} />}
        </ShowMore>
      </div>
    </section>
  );
}

interface Line {
  fit: Fit;
  place: number;
  table?: Table;
}

const FIGURES = [
  ["mean", "Mean", ""],
  ["q5", "5%", "optional"],
  ["q95", "95%", "optional"],
  ["r_hat", "R-hat", ""],
  ["ess_bulk", "Bulk ESS", "optional"],
  ["ess_per_second", "ESS/s", ""],
  ["ess_per_gradient", "ESS/grad", "optional"],
] as const;

function Parameter({ name, lines }: { name: string; lines: Line[] }) {
  const estimates = lines.map(({ table }) => table?.estimates.find((each) => each.name === name));
  const ends = estimates.flatMap((each) => [each?.q5 ?? Number.NaN, each?.q95 ?? Number.NaN]);
  const [low, high] = extent(ends) ?? [0, 0];
  const at = (value: number) => `${high > low ? (100 * (value - low)) / (high - low) : 50}%`;

  function bar({ q5, q50, q95 }: Estimate, colour: string) {
    if (q5 === null || q50 === null || q95 === null) return null;
    return (
      <svg role="img" aria-label={format.between(q5, q95)} style={{ color: cssColour(colour) }}>
        <line x1={at(q5)} x2={at(q95)} y1="6" y2="6" stroke="currentColor" stroke-width="3" />
        <circle
          cx={at(q50)}
          cy="6"
          r="4"
          fill="var(--surface)"
          stroke="currentColor"
          stroke-width="2"
        />
      </svg>
    );
  }

  return (
    <div class="sheet">
      <table aria-label={`Estimates of ${name}`}>
        <thead>
          <tr>
            <th scope="col">
              <bdi>{name}</bdi>
            </th>
            <th scope="col" class="interval">
              <span class="ends">
                <span>{format.estimate(low, high - low)}</span>{" "}
                <span>{format.estimate(high, high - low)}</span>
              </span>
            </th>
            {FIGURES.map(([figure, text, kind]) => (
              <th key={figure} scope="col" class={`figure ${kind}`}>
                {text}
              </th>
            ))}
          </tr>
        </thead>
        <tbody>
          {lines.map(({ fit, place, table }, i) => {
            const estimate = estimates[i];
            return (
              <tr key={keyOf(fit)}>
                <th scope="row">
                  <a
                    href={`${runPage(fit.id)}#view=sampler${fit.lane ? `&chain=${fit.lane}` : ""}`}
                  >
                    <bdi>{fit.label}</bdi>
                  </a>
                </th>
                <td class="interval">{estimate && bar(estimate, colourAt(place))}</td>
                {FIGURES.map(([figure, , kind]) => {
                  const value = estimate?.[figure] ?? null;
                  const fails = table && value !== null && failing(table, figure, value);
                  return (
                    <td key={figure} class={`figure ${kind} ${fails ? "fails" : ""}`}>
                      {shown(estimate, figure)}
                    </td>
                  );
                })}
              </tr>
            );
          })}
        </tbody>
      </table>
    </div>
  );
}
