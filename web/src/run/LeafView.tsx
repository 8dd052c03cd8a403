import { useMemo } from "preact/hooks";
import { adjust, useAddress } from "../address";
import type { PlaneHead } from "../api";
import { type Part, type Plane, runRoute, type Trace, withQuery } from "../api";
import { chainColour } from "../chains";
import * as format from "../format";
import { batchAxis, type Entry, isComplex, partsOf, ravel, sizeOf, unravel } from "../leaves";
import { usePictures } from "../live/following";
import { Blank } from "../panels/Blank";
import { ImageGrid } from "../panels/ImageGrid";
import { Panel, useSwitch } from "../panels/Panel";
import { PlaneChart } from "../panels/PlaneChart";
import { useRepeat } from "../panels/Repeat";
import { HistogramChart, SweepChart } from "../panels/Tiles";
import { TracePanel } from "../panels/TracePanel";
import { type Run, topicOf } from "./context";
import { Player } from "./Player";
import { elementOf, GRID_CELLS, PositionField, Slicer, slicingOf } from "./slicing";

interface Props {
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

export function LeafView({ run, entry }: Props) {
  const address = useAddress();
  const mark = address.whole("step");
  if (sizeOf(entry) > 1) return <Tensor {...{ run, entry }} />;
  return (
    <div class="leaf">
      <Heading {...{ run, entry }} />
      {!sizeOf(entry) && <p class="blank">This array has no elements.</p>}
      {sizeOf(entry) === 1 &&
        namedParts(entry).map(([part, suffix], at) => (
          <TracePanel
            key={part}
            id={at ? `${entry.id}:${part}` : entry.id}
            name={entry.title + suffix}
            size="large"
            mark={mark}
            marked={address.text("mark") === "trace" && !at}
            topics={[topicOf(run, entry, part)]}
          />
        ))}
    </div>
  );
}

function Heading({ run, entry, step }: Props & { step?: number }) {
  const [, pinButton] = useSwitch("pin", entry.id, "Keep at the top of the charts");
  const { chain, count } = run.series(entry.folder);
  const file = (step?: number) =>
    withQuery(runRoute(run.state.id, "/leaf.npy"), {
      folder: entry.folder,
      leaf: entry.index,
      chain,
      step,
    });
  return (
    <header class="heading">
      <h2>
        <bdi>{entry.fullName}</bdi>
      </h2>
      <code class="type">{format.leafType(entry)}</code>
      {pinButton}
      <span class="downloads">
        <span class="quiet">Download {count > 1 && `chain ${chain} `}as .npy:</span>
        {step !== undefined && (
          <a href={file(step)} download>
            this step
          </a>
        )}
        <a href={file()} download>
          all steps
        </a>
      </span>
    </header>
  );
}

function Tensor({ run, entry }: Props) {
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

function History({ run, entry, mark }: Props & { mark?: number }) {
  const address = useAddress();
  const { feed } = run;
  const { chain, chains, count } = run.series(entry.folder);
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
  const ofChain = count > 1 && <span class="quiet">chain {chain}</span>;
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
