import type { ComponentChildren } from "preact";
import { adjust, useAddress } from "../address";
import { type Estimate, type Plots, runRoute, type Table, withQuery } from "../api";
import { useFetched } from "../fetched";
import * as format from "../format";
import { type Entry, isComplex, leafId, sizeOf, unravel } from "../leaves";
import { Panel, useSwitch } from "../panels/Panel";
import { TracePanel } from "../panels/TracePanel";
import { Choice } from "../parts/Choice";
import { Notice } from "../parts/Notice";
import { NumberField } from "../parts/NumberField";
import { Pager } from "../parts/Pager";
import type { Run, Section } from "../run/context";
import { elementOf } from "../run/slicing";
import { Autocorrelation, Density, Ranks } from "./Curves";
import { Estimates } from "./Estimates";
import { Pairs } from "./Pairs";
import { RaggedChains } from "./RaggedChains";

const AGAIN_MS = 1500;

type Element = Pick<Estimate, "name" | "leaf" | "element">;

const isReal = (entry: Entry) =>
  sizeOf(entry) > 0 && !isComplex(entry) && !entry.original?.startsWith("key<");

/** Asks again and again while the run goes on, and once more when it has ended. */
function useDraws<T>(run: Run, route: string, fields: Parameters<typeof withQuery>[1]) {
  const running = run.state.status === "running";
  const path = withQuery(runRoute(run.state.id, `/draws/${route}`), fields);
  return useFetched<T>(path, () => (running ? AGAIN_MS : undefined), running || run.state.rows);
}

export function SamplerView({ run }: { run: Run }) {
  const asked = useAddress().text("series");
  const sections = run.sections.filter(({ entries }) => entries.some(isReal));
  const section =
    sections.find(({ folder }) => folder === asked) ??
    sections.find(({ folder }) => folder === run.feed.view.roles?.draws) ??
    // Any series can be taken for draws.
    sections.find(({ folder }) => run.series(folder).count > 1) ??
    sections[0];
  if (!section) return <p class="blank">No series has real numbers that could be draws.</p>;
  const chooser = (
    <Choice
      label="Series"
      value={section.folder}
      options={sections.map(({ folder, name }) => [folder, name])}
      onValue={(series) => adjust({ series, leaf: null, element: null, pair: null, offset: null })}
    />
  );
  return <Draws key={section.folder} {...{ run, section, chooser }} />;
}

function Draws({
  run,
  section,
  chooser,
}: {
  run: Run;
  section: Section;
  chooser: ComponentChildren;
}) {
  const address = useAddress();
  const { folder } = section;
  const cuts = !run.series(folder).warmupApart;
  const all = address.text("chains") === "all";
  const warmup = cuts ? address.whole("warmup") : undefined;
  const [offset = 0] = address.indices("offset") ?? [];
  const choice = { folder, warmup, all_chains: all ? "true" : undefined };
  const { data: table, error, stale } = useDraws<Table>(run, "table", { ...choice, offset });
  const estimates = table?.estimates ?? [];

  const entry = section.entries.find((each) => each.id === address.text("leaf") && isReal(each));
  const find = (leaf?: number, element?: number) =>
    estimates.find((each) => each.leaf === leaf && each.element === element);
  const asked = entry && elementIn(entry, elementOf(address, entry));
  const chosen = asked
    ? find(asked.leaf, asked.element)
    : worst(estimates, run.state.status === "running");
  const x = asked ?? chosen;
  // A funnel shows against an element that it holds, and those come last.
  const y =
    find(...(address.indices("pair") ?? [])) ?? estimates.findLast((each) => each !== chosen) ?? x;

  return (
    <div class="sampler">
      <div class="controls">
        {chooser}
        {cuts && (
          <NumberField
            label="Warm-up ends at step"
            placeholder="none"
            value={warmup}
            onValue={(warmup) => adjust({ warmup })}
          />
        )}
        {table && <span class="quiet basis">{basisOf(table)}</span>}
      </div>
      {table?.ragged && !stale && (
        <RaggedChains {...{ all, warmup }} ragged={table.ragged} thinned={table.thinned} />
      )}
      {error && <Notice bad>{error.message}</Notice>}
      {!table && !error && <p class="blank">Computing…</p>}
      {table && !estimates.length && (
        <p class="blank">No draws here. Move the end of the warm-up.</p>
      )}
      {table && estimates.length > 0 && (
        <Estimates
          {...{ table, chosen }}
          busy={stale}
          onChoose={({ leaf, element }) =>
            adjust({ series: folder, leaf: leafId(folder, leaf), element })
          }
        />
      )}
      {table && <Pager offset={offset} length={table.page} total={table.elements} />}
      {x && y && <ElementPlots {...{ run, choice, x, y, estimates }} />}
    </div>
  );
}

function elementIn({ title, shape, index }: Entry, element: number): Element {
  return {
    name: shape.length ? `${title}[${unravel(element, shape)}]` : title,
    leaf: index,
    element,
  };
}

/** While the run goes on, the first: the plots should not jump from one element to another. */
function worst(estimates: Estimate[], running: boolean): Estimate | undefined {
  const ess = (estimate?: Estimate) => estimate?.ess_bulk ?? Number.POSITIVE_INFINITY;
  return estimates.reduce((a, b) => (!running && ess(b) < ess(a) ? b : a), estimates[0]);
}

function basisOf({ chains, draws, marked, thinned, left_out, divergences }: Table): string {
  const facts = [
    `${format.plural(chains, "chain")} × ${format.plural(draws, "draw")}`,
    marked && "warm-up left out",
    thinned && "thinned to evenly spaced steps, which can only lower the ESS",
    left_out > 0 && `${format.count(left_out)} more left out to make the chains equal`,
    divergences !== null && format.plural(divergences, "divergence"),
  ];
  return facts.filter(Boolean).join(" · ");
}

interface PlotsProps {
  run: Run;
  /** Which draws. */
  choice: { folder: string; warmup?: number; all_chains?: string };
  x: Element;
  y: Element;
  estimates: Estimate[];
}

function ElementPlots({ run, choice, x, y, estimates }: PlotsProps) {
  const { folder, warmup } = choice;
  const { chains } = run.series(folder);
  const { leaf, element } = x;
  const {
    data: plots,
    error,
    stale: busy,
  } = useDraws<Plots>(run, "plots", {
    ...{ ...choice, leaf, element, first_chain: chains[0] },
    ...{ other_leaf: y.leaf, other_element: y.element },
  });
  const [logX, logXButton] = useSwitch("log", "across", "Logarithmic scale across", "log x");
  const [logY, logYButton] = useSwitch("log", "up", "Logarithmic scale up", "log y");
  const blank = (
    <p class="blank">
      {error?.message ?? (plots ? "It needs 4 finite draws that differ." : "Computing…")}
    </p>
  );
  const curves = plots?.chains.length ? { chains: plots.chains, busy } : undefined;
  const other = (
    <Choice
      label="against"
      value={`${y.leaf},${y.element}`}
      options={estimates.map(({ leaf, element, name }) => [`${leaf},${element}`, name])}
      onValue={(pair) => adjust({ pair })}
    />
  );

  return (
    <section class="cards diagnostics" aria-label={`Plots of ${x.name}`}>
      <TracePanel
        id={leafId(folder, leaf)}
        name={`Trace of ${x.name}`}
        mark={warmup}
        topics={[{ feed: run.feed, subject: { kind: "lines", folder, leaf, element, chains } }]}
      />
      <Panel name={`Density of ${x.name}`}>{curves ? <Density {...curves} /> : blank}</Panel>
      <Panel
        name="Pair plot"
        heading={[<bdi class="title">{x.name}</bdi>, other]}
        tools={[logXButton, logYButton]}
      >
        {plots ? (
          <Pairs {...{ plots, busy }} names={[x.name, y.name]} logs={[logX, logY]} />
        ) : (
          blank
        )}
      </Panel>
      <Panel name={`Ranks of ${x.name}`}>{curves ? <Ranks {...curves} /> : blank}</Panel>
      <Panel name={`Autocorrelation of ${x.name}`}>
        {curves ? <Autocorrelation {...curves} /> : blank}
      </Panel>
    </section>
  );
}
