// The Layers tab: a heatmap of layer against step for each statistic, and a table of the layers.

import { useMemo } from "preact/hooks";
import { adjust, linkTo, useAddress } from "../address";
import type { LayerRow, LayerStatistic, Layers } from "../api";
import { useQuery } from "../data/hooks";
import type { Run } from "../data/run";
import { EVIDENCE } from "../evidence";
import * as format from "../format";
import { hasWords, leafId, wordsOf } from "../leaves";
import { Heatmap, sideBySide } from "../panels/heatmaps";
import { Blank, Panel } from "../panels/Panel";
import { useTimeline } from "../panels/timeline";
import { Choice, LongName, ShowMore } from "../parts/controls";
import { Notice } from "../parts/notices";
import { extent } from "../plot/axes";
import { canvasOf, heatPixels, SHARES } from "../plot/colours";
import { viewOf } from "../run/views";

const POLL_MS = 2000;
const ROWS_AT_FIRST = 100;
const PIXELS = { layer: 15, around: 110, least: 230, most: 560 };

/** In the order in which they are shown. A share lies from 0 to 1, and the rest span decades. */
const MEANINGS: Record<string, [text: string, isShare?: boolean]> = {
  grad_rms: ["Root mean square of the gradient"],
  update_ratio: ["Size of one update, over that of the weights"],
  dead: ["Share of the units that are off or saturated for every example", true],
  output_rms: ["Root mean square of the output, before the activation"],
  output_max: ["Largest magnitude in the output"],
  weight_rms: ["Root mean square of the weights"],
  update_lost: ["Share of the update that was rounded away", true],
};
const ORDER = Object.keys(MEANINGS);
const placeOf = ({ name }: LayerStatistic) =>
  (ORDER.indexOf(name) + ORDER.length + 1) % (ORDER.length + 1);

export function LayersView({ run }: { run: Run }) {
  const address = useAddress();
  const models = run.feed.view.roles?.models ?? [];
  const folder = models.find((each) => each === address.text("series")) ?? models[0];
  const { axis, window } = useTimeline();
  const [start, end] = (axis === "step" && window) || [];
  const series = run.series(folder ?? "");
  const running = run.state.status === "running";
  const { data, error, stale } = useQuery(
    "layers",
    folder ? { run: run.state.id, folder, chain: series.chain, start, end } : undefined,
    () => (running ? POLL_MS : undefined),
    running || run.state.rows,
  );
  const query = address.text("q") ?? "";
  const layers = useMemo(() => data && narrowed(data, query), [data, query]);

  if (!folder) {
    return (
      <p class="blank">
        <span>
          This run has no layers. Wrap its training step: <code>step = mc.probe(step)</code>.
        </span>
      </p>
    );
  }
  if (!layers) return error ? <Notice bad>{error.message}</Notice> : <p class="blank">Loading…</p>;
  const isMarked = address.text("mark") === "layer";
  const chosen = data?.rows[address.whole("element") ?? -1];
  const choose = (row?: LayerRow) =>
    adjust({ element: row && data?.rows.indexOf(row), mark: null });
  const facts = [
    format.plural(layers.rows.length, layers.order === "names" ? "weight" : "layer"),
    layers.order === "names" ? "in the order of their names" : "in the order in which data flows",
    series.count > 1 && series.chainName,
    layers.thinned && "evenly spaced steps only; zoom in for the others",
  ];
  return (
    <div class="layers">
      <div class="controls">
        {models.length > 1 && (
          <Choice
            label="Series"
            value={folder}
            options={models.map((each) => [each, run.series(each).name])}
            onValue={(series) => adjust({ series, element: null, mark: null })}
          />
        )}
        <span class="quiet basis">{facts.filter(Boolean).join(" · ")}</span>
      </div>
      {error && <Notice bad>{error.message}</Notice>}
      {layers.rows.length ? (
        <>
          <section
            class="cards crowded"
            style={{ "--height": `${heightFor(layers.rows.length)}px` }}
          >
            {layers.statistics.map((statistic) => (
              <Panel
                key={statistic.name}
                name={statistic.name}
                marked={isMarked && address.text("leaf") === leafId(folder, statistic.leaf ?? -1)}
                heading={
                  <bdi class="title" title={MEANINGS[statistic.name]?.[0]}>
                    {statistic.name}
                  </bdi>
                }
              >
                <LayerMap {...{ statistic, choose }} rows={layers.rows} busy={stale} />
              </Panel>
            ))}
          </section>
          <LayerTable {...{ folder, layers, chosen, isMarked }} />
        </>
      ) : (
        <p class="blank">No layer has all those words in its name.</p>
      )}
    </div>
  );
}

const heightFor = (layers: number) =>
  Math.min(Math.max(PIXELS.around + PIXELS.layer * layers, PIXELS.least), PIXELS.most);

function narrowed(layers: Layers, query: string): Layers {
  const words = wordsOf(query);
  const kept = layers.rows.map(({ name }) => hasWords(name, words));
  const only = <T,>(items: T[]) => items.filter((_, at) => kept[at]);
  const statistics = layers.statistics
    .map((each) => ({ ...each, values: each.values.map(only) }))
    .sort((a, b) => placeOf(a) - placeOf(b));
  return { ...layers, rows: only(layers.rows), statistics };
}

/** Without the folders that all begin with, and the last part that all share. */
function briefNames(names: string[]): string[] {
  let parts = names.map((name) => name.split("/"));
  for (const end of [0, -1]) {
    while (parts.every((own) => own.length > 1 && own.at(end) === parts[0]?.at(end)))
      parts = parts.map((own) => own.toSpliced(end, 1));
  }
  return parts.map((own) => own.join("/"));
}

interface MapProps {
  statistic: LayerStatistic;
  rows: LayerRow[];
  busy: boolean;
  choose(row?: LayerRow): void;
}

function LayerMap({ statistic, rows, busy, choose }: MapProps) {
  const { name, steps } = statistic;
  const isShare = MEANINGS[name]?.[1];
  const { axis, window } = useTimeline();
  const mark = useAddress().whole("step");
  const { columns, ramp, image, names, zeros } = useMemo(() => {
    const values = statistic.values.map((own) => Float64Array.from(own, (x) => x ?? Number.NaN));
    const cells = sideBySide(values);
    const [low, high] = isShare ? [0, 1] : (extent(cells, true) ?? [1, 1]);
    const scaled = (x: number) => (isShare ? x : Math.log(Math.max(x, low)));
    const pixels = heatPixels(cells.map(scaled), { ...SHARES, range: [scaled(low), scaled(high)] });
    const zeros = !isShare && cells.includes(0);
    cells.forEach((x, i) => {
      if (zeros && x === 0) pixels[4 * i + 3] = 0;
    });
    const [first = 0, last = 0] = [steps[0], steps.at(-1)];
    const edges = [...steps, last + Math.max((last - first) / steps.length, 1)];
    return {
      columns: { edges, steps, values },
      ramp: { ...SHARES, range: [low, high] as [number, number] },
      image: steps.length ? canvasOf(pixels, steps.length) : undefined,
      names: briefNames(rows.map((row) => row.name)),
      zeros,
    };
  }, [statistic]);

  if (!image) return <Blank busy={busy} zoomed={!!window} />;
  return (
    <Heatmap
      {...{ columns, ramp, image, mark }}
      label={`${name} of each layer over time`}
      head={{ repeats: 1, skips: false, width: 1 }}
      window={axis === "step" ? window : undefined}
      status={{ busy }}
      y={{
        range: [rows.length, 0],
        kind: "index",
        labelAt: (at) => names[at] ?? "",
        labelEnd: 12,
        title: "layer",
      }}
      ends={[0, rows.length]}
      note={(isShare ? "" : " · logarithmic") + (zeros ? " · blank is 0" : "")}
      sheet={() => [
        ["step", ...rows.map((row) => row.name)],
        ...columns.values.map((column, at) => [steps[at], ...column]),
      ]}
      read={(column, y) =>
        `${names[Math.floor(y)]} = ${format.number(column[Math.floor(y)] ?? Number.NaN, 3)}`
      }
      onPick={(_step, _column, y) => choose(rows[Math.floor(y)])}
      onZoom={() => {}}
    />
  );
}

interface TableProps {
  folder: string;
  layers: Layers;
  chosen?: LayerRow;
  isMarked: boolean;
}

function LayerTable({ folder, layers: { rows, statistics, order }, chosen, isMarked }: TableProps) {
  const address = useAddress();
  const probed = order === "data flow";
  const last = statistics[0]?.steps.at(-1);
  const places = useMemo(() => [...rows.keys()], [rows]);

  function line(at: number) {
    const row = rows[at] as LayerRow;
    const { leaf, element, file, line } = row;
    const chart = viewOf(address, { view: "leaf", leaf: leafId(folder, leaf), element, q: null });
    return (
      <tr key={row.name} class={row === chosen ? `chosen ${isMarked ? EVIDENCE : ""}` : undefined}>
        <th scope="row">
          <a {...linkTo(chart)}>
            <LongName text={row.name} />
          </a>
        </th>
        <td>{row.shape?.join(" × ") ?? (row.size ? format.count(row.size) : "–")}</td>
        {probed && <td class="quiet">{row.trained ? row.kind : `${row.kind}, frozen`}</td>}
        {probed && (
          <td title={file ?? undefined}>
            <code>{file ? `${file.split(/[\\/]/).at(-1)}:${line}` : "–"}</code>
          </td>
        )}
        {statistics.map(({ name, values }) => {
          const value = values.at(-1)?.[at];
          return (
            <td key={name} class={value === null ? "figure fails" : "figure"}>
              {value === undefined ? "–" : value === null ? "not finite" : format.number(value, 3)}
            </td>
          );
        })}
      </tr>
    );
  }

  return (
    <div class="sheet">
      <table aria-label="Layers">
        <thead>
          <tr>
            <th scope="col">Layer{last !== undefined && `, at step ${format.count(last)}`}</th>
            <th scope="col">{rows.some(({ shape }) => shape) ? "Shape" : "Size"}</th>
            {probed && <th scope="col">Kind</th>}
            {probed && <th scope="col">Line</th>}
            {statistics.map(({ name }) => (
              <th key={name} scope="col" class="figure" title={MEANINGS[name]?.[0]}>
                {name}
              </th>
            ))}
          </tr>
        </thead>
        <tbody>
          <ShowMore
            items={places}
            first={ROWS_AT_FIRST}
            least={chosen ? rows.indexOf(chosen) + 1 : 0}
            noun="layers"
          >
            {line}
          </ShowMore>
        </tbody>
      </table>
    </div>
  );
}
