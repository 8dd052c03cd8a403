// A leaf's own view: its heading, its downloads and its charts.

import { useEffect, useMemo, useState } from "preact/hooks";
import { adjust, useAddress } from "../address";
import type { Part, Plane, PlaneHead, Trace } from "../api";
import { chainColour } from "../chains";
import { usePictures, useSource } from "../data/hooks";
import type { Run } from "../data/run";
import * as format from "../format";
import { batchAxis, type Entry, isComplex, partsOf, ravel, sizeOf, unravel } from "../leaves";
import { HistogramChart, SweepChart } from "../panels/heatmaps";
import { MediaPanel } from "../panels/MediaPanel";
import { Blank, Panel, useSwitch } from "../panels/Panel";
import { ImageGrid, PlaneChart } from "../panels/planes";
import { TracePanel } from "../panels/TracePanel";
import { useRepeat } from "../panels/tensors";
import type { LineTopic } from "../panels/traces";
import { NumberField, RowSlider } from "../parts/controls";
import { alone, type Chart, overviewOf } from "./overview";
import { elementOf, GRID_CELLS, PositionField, Slicer, slicingOf } from "./slicing";

export interface LeafProps {
  run: Run;
  entry: Entry;
}

const PLANE_CELLS = 256;

const IMAGES_IN_A_GRID = 36;

/** Each part to show, and what it adds to a panel's name. */
const namedParts = (entry: Entry) =>
  partsOf(entry)
    .slice(0, sizeOf(entry) > 1 ? 2 : undefined)
    .map((part): [Part, string] => [part, isComplex(entry) ? `, ${part}` : ""]);

/** A scalar's lines. */
function topicOf(
  { feed, errors, series }: Run,
  { id, folder, index }: Entry,
  part: Part,
): LineTopic {
  const error = part === "real" ? errors.get(id) : undefined;
  return {
    feed,
    subject: { kind: "lines", folder, leaf: index, part, chains: series(folder).chains },
    error: error && { folder: error.folder, leaf: error.index },
  };
}

/** The lines of a chart. Its splits have a colour each, unless the colours are needed for chains. */
export function topicsOf(run: Run, { name, members }: Chart, part: Part): LineTopic[] {
  const topics = members.map(([, entry]) => topicOf(run, entry, part));
  if (topics.length === 1) return topics;
  const byChain = topics.some(({ subject }) => subject.chains.length > 1);
  return topics.map((topic, at) => ({
    ...topic,
    name: members[at]?.[0] || name,
    colour: chainColour(at),
    split: byChain ? at : undefined,
  }));
}

export const NoElements = () => <p class="blank">This array has no elements.</p>;

export const EmptyView = (props: LeafProps) => (
  <div class="leaf">
    <Heading {...props} />
    <NoElements />
  </div>
);

export function ScalarView({ run, entry }: LeafProps) {
  const address = useAddress();
  const joint = address.text("joint")
    ? overviewIn(run).scalars.find(({ members }) => members.some(([, { id }]) => id === entry.id))
    : undefined;
  const chart = joint ?? alone(entry);
  return (
    <div class="leaf">
      {chart.members.map(([, entry]) => (
        <Heading key={entry.id} {...{ run, entry }} />
      ))}
      {namedParts(entry).map(([part, suffix], at) => (
        <TracePanel
          key={part}
          id={at ? `${entry.id}:${part}` : entry.id}
          name={chart.name + suffix}
          size="large"
          mark={address.whole("step")}
          marked={address.text("mark") === "trace" && !at}
          topics={topicsOf(run, chart, part)}
        />
      ))}
    </div>
  );
}

export function MediaView({ run, entry }: LeafProps) {
  const topics = [{ feed: run.feed, entry, chain: run.series(entry.folder).chain }];
  return (
    <div class="leaf">
      <Heading {...{ run, entry }} />
      <MediaPanel id={entry.id} name={entry.title} size="large" topics={topics} />
    </div>
  );
}

export const overviewIn = ({ sections, series, aim }: Run) =>
  overviewOf(sections, (folder) => !!series(folder).role, aim);

function Heading({ run, entry, step }: LeafProps & { step?: number }) {
  const [, pinButton] = useSwitch("pin", entry.id, "Keep at the top of the charts");
  const { chain, chainName, count } = run.series(entry.folder);
  const source = useSource();
  const file = (step?: number) =>
    source.leafFile({ run: run.state.id, folder: entry.folder, leaf: entry.index, chain, step });
  return (
    <header class="heading">
      <h2>
        <bdi>{entry.fullName}</bdi>
      </h2>
      <code class="type">{format.leafType(entry)}</code>
      {pinButton}
      {!entry.media && (
        <span class="downloads">
          <span class="quiet">Download {count > 1 && `${chainName} `}as .npy:</span>
          {step !== undefined && (
            <a href={file(step)} download>
              this step
            </a>
          )}
          <a href={file()} download>
            all steps
          </a>
        </span>
      )}
    </header>
  );
}

export function TensorView({ run, entry }: LeafProps) {
  const address = useAddress();
  const { feed } = run;
  const { chain } = run.series(entry.folder);
  const [step, versus] = [address.whole("step"), address.whole("versus")];
  const { slicing, asImage } = slicingOf(address, entry);
  const parts = namedParts(entry);
  const repeat = useRepeat();
  const planes = parts.map(
    ([part]): Plane => ({
      ...{ kind: "plane", folder: entry.folder, leaf: entry.index, part, chain, repeat },
      ...{ step, versus, ...slicing, cells: asImage ? 2 * PLANE_CELLS : PLANE_CELLS },
    }),
  );
  const { pictures, problem, busy } = usePictures<PlaneHead>(
    planes.map((subject) => ({ feed, subject })),
  );
  const head = pictures[0]?.cells.length ? pictures[0].head : undefined;
  const reduced = !!head && head.group[0] * head.group[1] > 1;
  const mark = step === undefined ? undefined : head?.step;
  const batch = asImage ? batchAxis(entry) : undefined;

  return (
    <div class="leaf">
      <Heading {...{ run, entry }} step={head?.step} />
      {head && <Player {...{ head, step, versus, busy }} />}
      <Slicer {...{ entry, slicing, asImage, reduced }} />
      <div class="side-by-side">
        {batch !== undefined && (
          <Panel name="Batch" size="large">
            <ImageGrid
              {...{ feed, entry }}
              subject={gridOf(planes[0] as Plane, batch)}
              viewOf={(index) => address.with({ index })}
            />
          </Panel>
        )}
        {planes.map((plane, i) => {
          const picture = pictures[i];
          const name = `${versus === undefined ? "Values" : "Difference"}${parts[i]?.[1]}`;
          return (
            <Panel
              key={plane.part}
              name={name}
              size={plane.down === undefined ? undefined : "large"}
            >
              {picture?.cells.length ? (
                <PlaneChart
                  {...{ entry, plane, picture, busy, asImage }}
                  onBox={(box) => adjust({ box })}
                  onPick={(index) => adjust({ element: ravel(index, entry.shape) })}
                />
              ) : (
                <Blank {...{ problem, busy }} />
              )}
            </Panel>
          );
        })}
      </div>
      {useMemo(
        () => (
          <History {...{ run, entry, mark }} />
        ),
        [run, entry, mark],
      )}
    </div>
  );
}

/** The part of a batch that has the image which `plane` shows. */
function gridOf({ index = [], ...plane }: Plane, batch: number): Plane {
  const at = index[batch] ?? 0;
  const first = index.with(batch, at - (at % IMAGES_IN_A_GRID));
  return { ...plane, batch, index: first, box: undefined, cells: GRID_CELLS };
}

function History({ run, entry, mark }: LeafProps & { mark?: number }) {
  const address = useAddress();
  const { feed } = run;
  const { chain, chainName, chains, count } = run.series(entry.folder);
  const { pooling } = slicingOf(address, entry).slicing;
  const element = elementOf(address, entry);
  const index = unravel(element, entry.shape);
  const leaf = { folder: entry.folder, leaf: entry.index };
  const topic = (asked: Partial<Trace>) => ({
    feed,
    subject: { kind: "lines" as const, ...leaf, chains, ...asked },
  });
  const onPick = (step: number, picked = element) => adjust({ step, element: picked });
  const [tiles, traces] = [
    { feed, entry, mark, onPick },
    { mark, onStep: onPick },
  ];
  const ofChain = count > 1 && <span class="quiet">{chainName}</span>;
  const indexFields = index.map((at, axis) => (
    <PositionField
      key={axis}
      label={`Element's index ${axis}`}
      text=""
      {...{ entry, axis }}
      value={at}
      onValue={(to) => adjust({ element: ravel(index.with(axis, to), entry.shape) })}
    />
  ));

  return (
    <div class="cards">
      {namedParts(entry).flatMap(([part, suffix], at) => [
        <Panel key={`sweep ${part}`} name={`Elements over time${suffix}`} tools={ofChain}>
          <SweepChart
            id={`${entry.id}:${part}:sweep`}
            {...tiles}
            subject={{ kind: "sweep", ...leaf, part, chain, pooling }}
          />
        </Panel>,
        <Panel key={`histogram ${part}`} name={`Histogram over time${suffix}`} tools={ofChain}>
          <HistogramChart
            id={`${entry.id}:${part}:histogram`}
            {...tiles}
            subject={{ kind: "histogram", ...leaf, part, chain, bounds: entry.bounds }}
          />
        </Panel>,
        <TracePanel
          key={`element ${part}`}
          id={`${entry.id}:${part}`}
          name={`Element${suffix}`}
          marked={address.text("mark") === "trace" && !at}
          heading={[<span class="title">Element{suffix}</span>, indexFields]}
          topics={[topic({ element, part })]}
          {...traces}
        />,
      ])}
      <TracePanel
        id={`${entry.id}:norm`}
        name="Norm"
        topics={[topic({ measure: "norm" })]}
        {...traces}
      />
      <TracePanel
        id={`${entry.id}:range`}
        name="Range"
        tools={ofChain}
        topics={(["min", "max"] as const).map((measure, at) => ({
          ...topic({ measure, chains: [chain], part: partsOf(entry)[0] }),
          name: measure,
          colour: chainColour(at),
        }))}
        {...traces}
      />
      <TracePanel
        id={`${entry.id}:count`}
        name="Values not finite"
        topics={[topic({ measure: "non_finite" })]}
        {...traces}
      />
    </div>
  );
}

const PAUSE_MS = 120;
/** A long run plays in about this many pictures. */
const PICTURES = 200;

interface PlayerProps {
  head: PlaneHead;
  /** Undefined while it follows the newest row. */
  step?: number;
  versus?: number;
  busy: boolean;
}

function Player({ head, step, versus, busy }: PlayerProps) {
  const [playing, setPlaying] = useState(false);
  const { first, last, previous, next } = head;

  // The next step is asked for only once this one shows, so a slow server slows the film.
  useEffect(() => {
    if (!playing || busy) return;
    if (step === undefined || head.step === last) return setPlaying(false);
    const onward = Math.max(next, step + Math.floor((last - first) / PICTURES));
    const timer = setTimeout(() => adjust({ step: Math.min(onward, last) }), PAUSE_MS);
    return () => clearTimeout(timer);
  }, [playing, busy, step]);

  function go(step: number | undefined): void {
    setPlaying(false);
    adjust({ step });
  }

  function play(): void {
    if (!playing && (step === undefined || head.step === last)) adjust({ step: first });
    setPlaying(!playing);
  }

  return (
    <div class="controls player">
      <button type="button" class="play" onClick={play}>
        {playing ? "Pause" : "Play"}
      </button>
      <RowSlider {...{ first, previous, next, last, go }} value={step ?? last} />
      <NumberField
        label="Step"
        value={busy ? (step ?? head.step) : head.step}
        neighbours={[previous, next]}
        onValue={go}
      />
      <button
        type="button"
        aria-pressed={step === undefined}
        onClick={() => go(step === undefined ? head.step : undefined)}
      >
        Follow live
      </button>
      <NumberField
        label="Minus step"
        placeholder="none"
        value={versus === undefined || busy ? versus : (head.versus ?? versus)}
        neighbours={head.versus === null ? [previous, previous] : head.around_versus}
        onValue={(versus) => adjust({ versus })}
      />
    </div>
  );
}
