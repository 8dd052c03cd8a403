import { useState } from "preact/hooks";
import { linkTo, useAddress } from "../address";
import type { Box, Part, Plane, PlaneHead } from "../api";
import * as format from "../format";
import { type Entry, imageAxes, isComplex, longAxes, matrixAxes, sizeOf } from "../leaves";
import { type Topic, usePictures } from "../live/following";
import { Blank } from "../panels/Blank";
import { Panel, useSwitch } from "../panels/Panel";
import { PlaneChart } from "../panels/PlaneChart";
import { HistogramChart, SweepChart } from "../panels/Tiles";
import { TracePanel } from "../panels/TracePanel";
import type { Run } from "./context";
import { viewOf } from "./views";

interface Props {
  run: Run;
  entry: Entry;
  name: string;
  wide?: boolean;
}

/** One leaf, in the view that suits its shape and dtype. */
export function Card({ run, entry, name, wide }: Props) {
  const address = useAddress();
  const [, pinButton] = useSwitch("pin", entry.id, "Keep at the top");
  const [phase, phaseButton] = useSwitch("phase", entry.id, "Phase in place of modulus");
  const { feed } = run;
  const { chains, chain, count } = run.series(entry.folder);
  const size = sizeOf(entry);
  const part: Part = phase ? "phase" : "modulus";
  const leaf = { folder: entry.folder, leaf: entry.index, part };

  const heading = (
    <>
      <a
        class="title"
        title={entry.fullName}
        {...linkTo(viewOf(address, { view: "leaf", leaf: entry.id }))}
      >
        <bdi>{name}</bdi>
      </a>
      <code class="type">{format.leafType(entry)}</code>
      {isComplex(entry) && <span class="quiet">{part}</span>}
      {size > 1 && count > 1 && <span class="quiet">chain {chain}</span>}
    </>
  );
  const tools = [isComplex(entry) && phaseButton, pinButton];
  if (size === 1) {
    const topics = [{ feed, subject: { kind: "lines" as const, ...leaf, chains } }];
    return (
      <TracePanel
        id={entry.id}
        {...{ name, heading, tools, topics }}
        size={wide ? "wide" : undefined}
      />
    );
  }

  function body() {
    const { bounds } = entry;
    if (!size) return <p class="blank">This array has no elements.</p>;
    if (bounds) {
      return (
        <HistogramChart
          {...{ feed, entry }}
          subject={{ kind: "histogram", ...leaf, chain, bounds }}
        />
      );
    }
    if (longAxes(entry).length === 1) {
      return <SweepChart {...{ feed, entry }} subject={{ kind: "sweep", ...leaf, chain }} />;
    }
    const image = imageAxes(entry);
    const shown = image ? { ...image, pooling: "mean" as const, cells: 256 } : matrixAxes(entry);
    return (
      <Newest
        {...{ feed, entry }}
        subject={{ kind: "plane", ...leaf, chain, ...shown }}
        asImage={!!image}
      />
    );
  }

  return <Panel {...{ name, heading, tools }}>{body()}</Panel>;
}

function Newest({
  feed,
  subject,
  entry,
  asImage,
}: Topic<Plane> & { entry: Entry; asImage: boolean }) {
  const [box, onBox] = useState<Box>();
  const plane = { ...subject, box };
  const { pictures, problem, busy } = usePictures<PlaneHead>([{ feed, subject: plane }]);
  const [picture] = pictures;
  if (!picture?.cells.length) return <Blank {...{ problem, busy }} />;
  return <PlaneChart {...{ entry, plane, picture, busy, asImage, onBox }} />;
}
