// Which panel shows which kind of leaf: as a card among the charts, and in its own view.

import type { ComponentChildren, FunctionComponent } from "preact";
import { linkTo, useAddress, useKeyedAddress, useKeyedField } from "../address";
import type { Part, Plane, PlaneHead } from "../api";
import { usePictures } from "../data/hooks";
import type { Run } from "../data/run";
import * as format from "../format";
import {
  batchAxis,
  type Entry,
  imageAxes,
  isComplex,
  type LeafKind,
  matrixAxes,
  partsOf,
} from "../leaves";
import { HistogramChart, SweepChart } from "../panels/heatmaps";
import { MediaPanel } from "../panels/MediaPanel";
import { Blank, Panel, useSwitch } from "../panels/Panel";
import { ImageGrid, PlaneChart } from "../panels/planes";
import { TracePanel } from "../panels/TracePanel";
import { useRepeat } from "../panels/tensors";
import { Choice, LongName } from "../parts/controls";
import {
  EmptyView,
  type LeafProps,
  MediaView,
  NoElements,
  ScalarView,
  TensorView,
  topicsOf,
} from "./leafViews";
import type { Chart } from "./overview";
import { boxIn, GRID_CELLS } from "./slicing";
import { viewOf } from "./views";

interface LeafPanels {
  Card: FunctionComponent<CardProps>;
  View: FunctionComponent<LeafProps>;
}

const PANELS: Record<LeafKind, LeafPanels> = {
  empty: { Card: framed(NoElements), View: EmptyView },
  media: { Card: MediaCard, View: MediaView },
  scalar: { Card: ScalarCard, View: ScalarView },
  counts: { Card: framed(CountsCard), View: TensorView },
  vector: { Card: framed(VectorCard), View: TensorView },
  matrix: { Card: framed(PlaneCard), View: TensorView },
  image: { Card: framed(PlaneCard), View: TensorView },
  images: { Card: framed(ImagesCard), View: TensorView },
};

export function LeafView(props: LeafProps) {
  const { View } = PANELS[props.entry.kind];
  return <View {...props} />;
}

interface Props {
  run: Run;
  chart: Chart;
  /** Its name as it is written, if that is shorter. */
  title?: string;
  wide?: boolean;
  marked?: boolean;
}

interface CardProps extends LeafProps, Pick<Chart, "members"> {
  /** What every subject says of the leaf. */
  leaf: { folder: string; leaf: number; part: Part; chain: number };
  frame: { name: string; heading: ComponentChildren; tools: ComponentChildren; marked?: boolean };
  wide?: boolean;
}

/** One leaf, or one scalar of several splits. */
export function LeafCard({ run, chart: { name, members }, title = name, wide, marked }: Props) {
  const address = useAddress();
  const [[, entry]] = members as [[string, Entry]];
  const { id } = entry;
  const [, pinButton] = useSwitch("pin", id, "Keep at the top");
  const [asked, setPart] = useKeyedField("part", id);
  const { chain, chainName, count } = run.series(entry.folder);
  const parts = partsOf(entry);
  const part = parts.find((each) => each === asked) ?? parts[0];

  const heading = (
    <>
      <a
        class="title"
        title={members.map(([, { fullName }]) => fullName).join(", ")}
        {...linkTo(
          viewOf(address, { view: "leaf", leaf: id, joint: members.length > 1 ? 1 : null }),
        )}
      >
        <LongName text={title} />
      </a>
      <code class="type">{format.leafType(entry)}</code>
      {entry.kind !== "scalar" && count > 1 && <span class="quiet">{chainName}</span>}
    </>
  );
  const partChoice = isComplex(entry) && (
    <Choice
      label="Part"
      text=""
      value={part}
      options={parts.map((each) => [each, each])}
      onValue={(to) => setPart(to === parts[0] ? undefined : to)}
    />
  );
  const { Card } = PANELS[entry.kind];
  return (
    <Card
      {...{ run, entry, members, wide }}
      leaf={{ folder: entry.folder, leaf: entry.index, part, chain }}
      frame={{ name, heading, tools: [partChoice, pinButton], marked }}
    />
  );
}

/** Puts a card's body in a Panel, where it exists only while it is on the screen. */
function framed(Body: FunctionComponent<CardProps>) {
  return (props: CardProps) => (
    <Panel {...props.frame}>
      <Body {...props} />
    </Panel>
  );
}

function ScalarCard({ run, entry, members, leaf, frame, wide }: CardProps) {
  const topics = topicsOf(run, { name: frame.name, members }, leaf.part);
  return <TracePanel {...frame} id={entry.id} topics={topics} size={wide ? "wide" : undefined} />;
}

function MediaCard({ run: { feed }, entry, leaf: { chain }, frame }: CardProps) {
  return <MediaPanel {...frame} id={entry.id} topics={[{ feed, entry, chain }]} />;
}

function CountsCard({ run: { feed }, entry, leaf }: CardProps) {
  const { id, bounds } = entry;
  return (
    <HistogramChart {...{ id, feed, entry }} subject={{ kind: "histogram", ...leaf, bounds }} />
  );
}

function VectorCard({ run: { feed }, entry, leaf }: CardProps) {
  return <SweepChart id={entry.id} {...{ feed, entry }} subject={{ kind: "sweep", ...leaf }} />;
}

const IMAGE_CELLS = 256;

function planeOf({ entry, leaf }: CardProps): Plane {
  const image = imageAxes(entry);
  if (!image) return { kind: "plane", ...leaf, ...matrixAxes(entry) };
  return { kind: "plane", ...leaf, ...image, pooling: "mean", cells: IMAGE_CELLS };
}

/** The newest row of a matrix or an image. */
function PlaneCard(props: CardProps) {
  const { run, entry } = props;
  const [crop, onBox] = useKeyedAddress("crop", entry.id);
  const plane = { ...planeOf(props), box: boxIn(crop, "value"), repeat: useRepeat() };
  const { pictures, problem, busy } = usePictures<PlaneHead>([{ feed: run.feed, subject: plane }]);
  const [picture] = pictures;
  if (!picture?.cells.length) return <Blank {...{ problem, busy }} />;
  return (
    <PlaneChart {...{ entry, plane, picture, busy, onBox }} asImage={entry.kind === "image"} />
  );
}

function ImagesCard(props: CardProps) {
  const { run, entry } = props;
  const address = useAddress();
  return (
    <ImageGrid
      feed={run.feed}
      entry={entry}
      subject={{ ...planeOf(props), batch: batchAxis(entry), cells: GRID_CELLS }}
      viewOf={(index) => viewOf(address, { view: "leaf", leaf: entry.id, index })}
    />
  );
}
