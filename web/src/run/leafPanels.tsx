import { linkTo, useAddress, useKept, useKeptField } from "../address";
import type { Plane, PlaneHead } from "../api";
import { chainColour } from "../chains";
import { type Topic, usePictures } from "../data/hooks";
import type { Run } from "../data/run";
import * as format from "../format";
import {
  batchAxis,
  type Entry,
  imageAxes,
  isComplex,
  longAxes,
  matrixAxes,
  partsOf,
  sizeOf,
} from "../leaves";
import { HistogramChart, SweepChart } from "../panels/heatmaps";
import { Blank, Panel, useSwitch } from "../panels/Panel";
import { ImageGrid, PlaneChart } from "../panels/planes";
import { TracePanel } from "../panels/TracePanel";
import { useRepeat } from "../panels/tensors";
import type { LineTopic } from "../panels/traces";
import { Choice, LongName } from "../parts/controls";
import { topicOf } from "./leafViews";
import type { Chart } from "./overview";
import { boxIn, GRID_CELLS } from "./slicing";
import { viewOf } from "./views";

interface Props {
  run: Run;
  chart: Chart;
  /** Its name as it is written, if that is shorter. */
  title?: string;
  wide?: boolean;
  marked?: boolean;
}

/** One leaf, in the view that suits its shape and dtype, or one scalar of several splits. */
export function Card({ run, chart: { name, members }, title = name, wide, marked }: Props) {
  const address = useAddress();
  const [[, entry]] = members as [[string, Entry]];
  const { id } = entry;
  const [, pinButton] = useSwitch("pin", id, "Keep at the top");
  const [asked, setPart] = useKept("part", id);
  const { feed } = run;
  const { chain, count } = run.series(entry.folder);
  const size = sizeOf(entry);
  const parts = partsOf(entry);
  const part = parts.find((each) => each === asked) ?? parts[0];
  const leaf = { folder: entry.folder, leaf: entry.index, part };

  const heading = (
    <>
      <a
        class="title"
        title={members.map(([, { fullName }]) => fullName).join(", ")}
        {...linkTo(viewOf(address, { view: "leaf", leaf: id }))}
      >
        <LongName text={title} />
      </a>
      <code class="type">{format.leafType(entry)}</code>
      {size > 1 && count > 1 && <span class="quiet">chain {chain}</span>}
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
  const tools = [partChoice, pinButton];
  if (size === 1) {
    const topics = members.map(([split, entry], at): LineTopic => {
      const topic = topicOf(run, entry, part);
      return members.length > 1
        ? { ...topic, name: split || name, colour: chainColour(at) }
        : topic;
    });
    return (
      <TracePanel
        {...{ id, name, heading, tools, topics, marked }}
        size={wide ? "wide" : undefined}
      />
    );
  }

  function body() {
    const { bounds } = entry;
    const shared = { id, feed, entry };
    if (!size) return <p class="blank">This array has no elements.</p>;
    if (bounds) {
      return <HistogramChart {...shared} subject={{ kind: "histogram", ...leaf, chain, bounds }} />;
    }
    if (longAxes(entry).length === 1) {
      return <SweepChart {...shared} subject={{ kind: "sweep", ...leaf, chain }} />;
    }
    const [image, batch] = [imageAxes(entry), batchAxis(entry)];
    const shown = image ? { ...image, pooling: "mean" as const, cells: 256 } : matrixAxes(entry);
    const subject: Plane = { kind: "plane", ...leaf, chain, ...shown };
    if (batch === undefined) return <Newest {...{ ...shared, subject }} asImage={!!image} />;
    return (
      <ImageGrid
        {...{ feed, entry }}
        subject={{ ...subject, batch, cells: GRID_CELLS }}
        viewOf={(index) => viewOf(address, { view: "leaf", leaf: id, index })}
      />
    );
  }

  return <Panel {...{ name, heading, tools, marked }}>{body()}</Panel>;
}

function Newest({
  id,
  feed,
  subject,
  entry,
  asImage,
}: Topic<Plane> & { id: string; entry: Entry; asImage: boolean }) {
  const [crop, onBox] = useKeptField("crop", id);
  const plane = { ...subject, box: boxIn(crop, "value"), repeat: useRepeat() };
  const { pictures, problem, busy } = usePictures<PlaneHead>([{ feed, subject: plane }]);
  const [picture] = pictures;
  if (!picture?.cells.length) return <Blank {...{ problem, busy }} />;
  return <PlaneChart {...{ entry, plane, picture, busy, asImage, onBox }} />;
}
