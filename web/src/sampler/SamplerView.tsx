import type { ComponentChildren } from "preact";
import { useEffect, useMemo, useState } from "preact/hooks";
import { adjust, useAddress } from "../address";
import type { Describing, Estimate, Evidence, Plots, Report, Table } from "../api";
import { CHAINS_AT_ONCE } from "../chains";
import { type QueryResult, useEdits, useQuery } from "../data/hooks";
import { lanesIn, type Run, type Section, sectionsKey } from "../data/run";
import type { Params } from "../data/source";
import * as format from "../format";
import { type Entry, elementName, isComplex, leafId, sizeOf } from "../leaves";
import { Panel, useSwitch } from "../panels/Panel";
import { TracePanel } from "../panels/TracePanel";
import { useSaving } from "../parts/actions";
import { Choice, NumberField, Pager } from "../parts/controls";
import { Notice } from "../parts/notices";
import { elementOf } from "../run/slicing";
import { AT_ELEMENT } from "../run/views";
import { Chains } from "./Chains";
import { Estimates, orderOf, RaggedChains } from "./Estimates";
import { Autocorrelation, Density, EnergyPlot, Frequencies, Pairs, Ranks, Rates } from "./plots";

const POLL_MS = 1500;
const TYPING_MS = 250;

type Element = Pick<Estimate, "name" | "leaf" | "element">;

const isReal = (entry: Entry) =>
  sizeOf(entry) > 0 && !isComplex(entry) && !entry.original?.startsWith("key<");

/** Asks again and again while the run goes on, and once more when it has ended. */
function useDraws<Name extends "estimates" | "plots">(run: Run, name: Name, params?: Params<Name>) {
  const running = run.state.status === "running";
  const version = `${running || run.state.rows} ${sectionsKey(run.feed.view)}`;
  return useQuery(name, params, () => (running ? POLL_MS : undefined), version);
}

/** It has the table of the chains, and says where the divergences gather. */
function useHealth({ state }: Run, warmup?: number) {
  const running = state.status === "running";
  const tried = useAddress().whole("warmup") === undefined ? undefined : warmup;
  const again = ({ complete }: Report) => (running || !complete ? POLL_MS : undefined);
  return useQuery(
    "health",
    { run: state.id, warmup: tried },
    again,
    `${running || state.rows} ${warmup}`,
  ).data;
}

export function SamplerView({ run }: { run: Run }) {
  const asked = useAddress().text("series");
  const sections = run.sections.filter(({ entries }) => entries.some(isReal));
  const section =
    sections.find(({ folder }) => folder === asked) ??
    sections.find(({ name }) => name === asked) ??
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
      onValue={(series) =>
        adjust({ series, leaf: null, element: null, pair: null, offset: null, mark: null })
      }
    />
  );
  return <Draws key={section.folder} {...{ run, section, chooser }} />;
}

/** What is typed reaches the server once it pauses, since each search is a new table. */
function useSettled(text: string): string {
  const [settled, setSettled] = useState(text);
  useEffect(() => {
    const timer = setTimeout(() => setSettled(text), TYPING_MS);
    return () => clearTimeout(timer);
  }, [text]);
  return text && settled;
}

/** The chains that are plotted. In a sweep, they are of the group of the chosen one. */
function fitOf(run: Run, folder: string): { chains: number[]; lane?: number; name?: string } {
  const { chain, chains, ranges } = run.series(folder);
  const { group = [], groups = {} } = lanesIn(run.feed.view, folder) ?? {};
  if (!group.some(Boolean)) return { chains };
  const first = group[chain] ?? 0;
  const hasRows = (lane: number) => ranges.some(([from, to]) => from <= lane && lane <= to);
  const own = [...group.keys()].filter((lane) => group[lane] === first && hasRows(lane));
  const start = own.indexOf(chain) - (own.indexOf(chain) % CHAINS_AT_ONCE);
  const shown = own.slice(start, start + CHAINS_AT_ONCE);
  return { chains: shown, lane: first || undefined, name: groups[first] };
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
  const entries = section.entries.filter(isReal);
  const entry = entries.find((each) => each.id === address.text("leaf"));
  const asked = entry && elementIn(entry, elementOf(address, entry));
  const all = address.text("chains") === "all";
  const warmup = useWarmup(run, folder);
  const { lane, ...fit } = fitOf(run, folder);
  const choice = { run: run.state.id, folder, warmup, lane, all_chains: all || undefined };
  const [order, query] = [orderOf(address), useSettled(address.text("q")?.trim() ?? "")];
  const place =
    asked && address.text("offset") === AT_ELEMENT
      ? { leaf: asked.leaf, element: asked.element }
      : { offset: address.indices("offset")?.[0] };
  const {
    data: table,
    error,
    stale,
  } = useDraws(run, "estimates", { ...choice, ...place, order, query });
  const estimates = table?.estimates ?? [];

  const running = run.state.status === "running";
  const report = useHealth(run, warmup);
  const funnel = report?.findings.find(
    (each) => each.kind === "divergences" && each.evidence?.folder === folder,
  );
  const elementAt = (place?: Evidence | null) => {
    const entry = entries.find(({ index }) => index === place?.leaf);
    return entry && elementIn(entry, place?.element ?? 0);
  };
  const parameters = estimates.filter(({ leaf }) => section.entries[leaf]?.dtype !== "bool");
  const x =
    asked ??
    elementAt(funnel?.evidence) ??
    worst(parameters.length ? parameters : estimates, running);
  const chains = report?.chain_tables.find(
    ({ series }) => series === run.series(folder).name.replace(/(^|\/)warmup_/, "$1"),
  );
  const chosen = estimates.find((each) => same(each, x));
  const [pairLeaf, pairElement = 0] = address.indices("pair") ?? [];
  const paired = entries.find((each) => each.index === pairLeaf && pairElement < sizeOf(each));
  const isAtFunnel = x && same(x, elementAt(funnel?.evidence));
  const usual = (isAtFunnel && elementAt(funnel?.partner)) || (x && partnerOf(x, entries));
  const y = paired ? elementIn(paired, pairElement) : usual;
  const plots = useDraws(
    run,
    "plots",
    x &&
      y && {
        ...{ ...choice, leaf: x.leaf, element: x.element },
        ...{
          other_leaf: y.leaf,
          other_element: y.element,
          first_chain: fit.chains[0],
        },
      },
  );
  // The two answers of a running fit are of different moments, so the count is the plot's own.
  const { divergences = null } = (plots.stale ? table : plots.data) ?? {};

  return (
    <div class="sampler">
      <div class="controls">
        {chooser}
        <DrawsSettings {...{ run, folder }} />
        {fit.name && (
          <span title="Each group is a fit of its own. For another, choose one of its lanes above.">
            Group <bdi>{fit.name}</bdi>
          </span>
        )}
        {table && <span class="quiet basis">{basisOf({ ...table, divergences })}</span>}
      </div>
      {chains && !section.superseded && <Chains table={chains} />}
      {table?.ragged && !stale && (
        <RaggedChains {...{ all, warmup }} ragged={table.ragged} thinned={table.thinned} />
      )}
      {error && <Notice bad>{error.message}</Notice>}
      {!table && !error && <p class="blank">Computing…</p>}
      {table && !estimates.length && (
        <p class="blank">
          {table.draws && query
            ? "No element has all those words in its name."
            : "No draws here. Move the end of the warm-up."}
        </p>
      )}
      {table && estimates.length > 0 && (
        <Estimates
          {...{ table, chosen }}
          busy={stale}
          onChoose={({ leaf, element }) =>
            adjust({
              ...{ series: folder, leaf: leafId(folder, leaf), element },
              ...{ offset: table.offset || null, mark: null },
            })
          }
        />
      )}
      {table && <Pager offset={table.offset} length={table.page} total={table.matches} />}
      {x && y && (
        <ElementPlots
          {...{ run, folder, warmup, x, y, estimates }}
          answer={plots}
          ordered={!table?.particles}
          energy={table?.energy}
        />
      )}
    </div>
  );
}

const same = (a: Element, b?: Element) => a.leaf === b?.leaf && a.element === b.element;

function elementIn(entry: Entry, element: number): Element {
  return { name: elementName(entry, element), leaf: entry.index, element };
}

/** A funnel shows against an element that it holds, and those are in the largest leaf. */
function partnerOf(x: Element, entries: Entry[]): Element {
  const lasts = entries
    .toSorted((a, b) => sizeOf(a) - sizeOf(b))
    .flatMap((entry) =>
      [2, 1].flatMap((n) => (sizeOf(entry) < n ? [] : elementIn(entry, sizeOf(entry) - n))),
    );
  return lasts.findLast((each) => !same(each, x)) ?? x;
}

/** While the run goes on, the first: the plots should not jump from one element to another. */
function worst(estimates: Estimate[], running: boolean): Estimate | undefined {
  const ess = (estimate?: Estimate) => estimate?.ess_bulk ?? Number.POSITIVE_INFINITY;
  return estimates.reduce((a, b) => (!running && ess(b) < ess(a) ? b : a), estimates[0]);
}

function basisOf(table: Table): string {
  const { chains, draws, marked, thinned, left_out, nested, particles, divergences } = table;
  const facts = [
    `${format.plural(chains, "chain")} × ${format.plural(draws, particles ? "particle" : "draw")}`,
    particles && "resampled by their weights; R-hat and ESS do not apply",
    marked && !particles && "warm-up left out",
    thinned && "thinned to evenly spaced steps, which can only lower the ESS",
    left_out > 0 && `${format.count(left_out)} more left out to make the chains equal`,
    nested && !particles && "R-hat is nested",
    divergences !== null && format.plural(divergences, "divergence"),
  ];
  return facts.filter(Boolean).join(" · ");
}

interface PlotsProps {
  run: Run;
  folder: string;
  warmup?: number;
  x: Element;
  y: Element;
  estimates: Estimate[];
  answer: QueryResult<Plots>;
  /** False for particles, whose order means nothing. */
  ordered: boolean;
  energy?: Table["energy"];
}

function ElementPlots(props: PlotsProps) {
  const { run, folder, warmup, x, y, estimates, answer, ordered, energy } = props;
  const { chains } = fitOf(run, folder);
  const { leaf, element } = x;
  const { data: plots, error, stale: busy } = answer;
  const mark = useAddress().text("mark");
  const others = estimates.some((each) => same(each, y)) ? estimates : [y, ...estimates];
  const [logX, logXButton] = useSwitch("log", "across", "Logarithmic scale across", "log x");
  const [logY, logYButton] = useSwitch("log", "up", "Logarithmic scale up", "log y");
  const blank = (
    <p class="blank">
      {error?.message ?? (plots ? "It needs 4 finite draws that differ." : "Computing…")}
    </p>
  );
  const names = lanesIn(run.feed.view, folder)?.names;
  const named = useMemo(
    () => plots?.chains.map((each) => ({ ...each, name: names?.[each.chain] })),
    [plots, names],
  );
  const curves = named?.length ? { chains: named, busy } : undefined;
  const isBoolean = run.entries.find(({ id }) => id === leafId(folder, leaf))?.dtype === "bool";
  const Distribution = isBoolean ? Rates : plots?.discrete ? Frequencies : Density;
  const other = (
    <Choice
      label="against"
      value={`${y.leaf},${y.element}`}
      options={others.map(({ leaf, element, name }) => [`${leaf},${element}`, name])}
      onValue={(pair) => adjust({ pair })}
    />
  );

  return (
    <section class="cards diagnostics" aria-label={`Plots of ${x.name}`}>
      {ordered && (
        <TracePanel
          id={leafId(folder, leaf)}
          name={`Trace of ${x.name}`}
          mark={warmup}
          marked={mark === "trace"}
          topics={[{ feed: run.feed, subject: { kind: "lines", folder, leaf, element, chains } }]}
        />
      )}
      <Panel
        name={`${isBoolean ? "Rate" : plots?.discrete ? "Frequencies" : "Density"} of ${x.name}`}
      >
        {curves ? <Distribution {...curves} /> : blank}
      </Panel>
      <Panel
        name="Pair plot"
        marked={mark === "pairs"}
        heading={[<bdi class="title">{x.name}</bdi>, other]}
        tools={[logXButton, logYButton]}
      >
        {plots ? (
          <Pairs {...{ plots, busy }} names={[x.name, y.name]} logs={[logX, logY]} />
        ) : (
          blank
        )}
      </Panel>
      {ordered && (
        <Panel name={`Ranks of ${x.name}`}>{curves ? <Ranks {...curves} /> : blank}</Panel>
      )}
      {ordered && (
        <Panel name={`Autocorrelation of ${x.name}`}>
          {curves ? <Autocorrelation {...curves} /> : blank}
        </Panel>
      )}
      {energy && (
        <Panel name="Energy" marked={mark === "energy"}>
          <EnergyPlot {...{ energy, busy }} />
        </Panel>
      )}
    </section>
  );
}

/** The step from which a series' rows count as draws: the address's, or else the stored one. */
function useWarmup(run: Run, folder: string): number | undefined {
  const tried = useAddress().whole("warmup");
  const { warmupApart, description } = run.series(folder);
  if (tried !== undefined && tried < 0) return description.warmup ?? undefined;
  return warmupApart ? undefined : (tried ?? description.warmup ?? undefined);
}

/** Stores whether a series is draws, and its warm-up. A reader's warm-up stays in the address. */
function DrawsSettings({ run, folder }: { run: Run; folder: string }) {
  const edits = useEdits();
  const [save, failure] = useSaving();
  const { name, role, description, warmupApart } = run.series(folder);
  const warmup = useWarmup(run, folder);
  const stored = { series: name, draws: description.draws, warmup: description.warmup };
  const describe = async (changes: Partial<Describing>) =>
    edits && save(edits.describe(run.state.id, { ...stored, ...changes }));
  const store = (step?: number) =>
    describe({ warmup: step ?? null }).then((saved) => saved && adjust({ warmup: null }));

  return (
    <>
      {edits && (role === null || role === "draws") && (
        <label class="field" title="Whether health judges this series as a sampler's draws">
          <input
            type="checkbox"
            checked={role === "draws"}
            onClick={(event) => {
              event.preventDefault(); // it shows what is stored
              describe({ draws: role !== "draws" });
            }}
          />
          Judge as draws
        </label>
      )}
      {!warmupApart && (role === null || role === "draws") && (
        <NumberField
          min={0}
          label="Warm-up ends at step"
          placeholder="none"
          value={warmup}
          onValue={(step) => (edits ? store(step) : adjust({ warmup: step }))}
        />
      )}
      {edits && warmup !== undefined && warmup !== description.warmup && (
        <button type="button" onClick={() => store(warmup)}>
          Store this cut
        </button>
      )}
      {failure}
    </>
  );
}
