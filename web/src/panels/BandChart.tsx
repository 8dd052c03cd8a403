// Groups of lines, each as its mean and a band from the least of them to the greatest.

import { useCallback, useMemo } from "preact/hooks";
import { useKeyedField } from "../address";
import type { BandHead } from "../api";
import { chainColour, colourAt } from "../chains";
import { usePictures } from "../data/hooks";
import * as format from "../format";
import { padded } from "../plot/axes";
import { type Draw, Plot } from "../plot/Plot";
import { band, dot, pen, stroke } from "../plot/strokes";
import { ink } from "../theme";
import { markNonFinite, type NonFiniteSpan } from "./drawLines";
import { rangeOf, useOutliers } from "./outliers";
import { Blank, EMPTY_ZOOM, Legend } from "./Panel";
import { nearest, placesOf } from "./readings";
import { axisRangeOf, BINS, pointAt, useCursor, useTimeline, zoomTo } from "./timeline";
import { type LineTopic, lanesOf, naming } from "./traces";

interface BandLine {
  key: string;
  name: string;
  colour: string;
  /** As docs/formats/feed.md lists them, with null or NaN where no member is finite. */
  cells: ArrayLike<number | null>[];
  /** What its members ended with. Its last bin is of several rows, and may read otherwise. */
  last?: string;
}

interface Props {
  /** Names it in the address. */
  id: string;
  label: string;
  bands: BandLine[];
  /** What one of a group's lines is. */
  member: string;
  busy: boolean;
  problem?: string;
  log?: boolean;
  note?: string | false;
  /** Whether its bands are of different runs. */
  compared?: boolean;
}

function binOf(cell: ArrayLike<number | null>) {
  const at = (field: number) => cell[field] ?? Number.NaN;
  return {
    from: at(1),
    to: at(2),
    mean: at(3),
    low: at(4),
    high: at(5),
    members: at(6),
    odd: at(7),
  };
}

type Bin = ReturnType<typeof binOf>;

const SLACK = 0.01;
const FEW_BINS = 30;

export function BandChart(props: Props) {
  const { id, label, bands, member, busy, problem, log, note, compared } = props;
  const [whole, outlierNote] = useOutliers(id);
  const { axis, window, against, smoothing } = useTimeline();
  const [alone, setAlone] = useKeyedField("only", id);
  const cursor = useCursor(axis);
  const cells = useCells(bands);
  const { groups, shown, bins, x, y, outliers } = useMemo(() => {
    const inside = ({ from, to }: Bin) => !window || (window[0] <= from && to <= window[1]);
    const groups = bands.map((each) => ({ ...each, bins: each.cells.map(binOf).filter(inside) }));
    const chosen = groups.find(({ key }) => key === alone);
    const shown = chosen ? [chosen] : groups;
    const bins = shown.flatMap((group) => group.bins);
    const x = axisRangeOf(
      bins.flatMap(({ from, to }) => [from, to]),
      window,
    );
    const values = shown.map(({ bins }) => bins.flatMap(({ low, high }) => [low, high]));
    return { groups, shown, bins, x, ...rangeOf(label, values, { log, whole, compared }) };
  }, [cells, alone, log, whole, window?.join()]);

  const draw = useCallback<Draw>(
    (context, x, y) => {
      const middles = (bins: Bin[]) => bins.map(({ from, to }) => (from + to) / 2);
      for (const { colour, bins } of shown) {
        if (!bins.some(({ members }) => members > 1)) continue;
        const [lows, highs] = [bins.map(({ low }) => low), bins.map(({ high }) => high)];
        band(context, x, y, ink(colour), middles(bins), lows, highs);
      }
      for (const { colour, bins } of shown) {
        const [xs, ys] = [middles(bins), bins.map(({ mean }) => mean)];
        pen(context, ink(colour), 1.5);
        stroke(context, x, y, { xs, ys });
        if (bins.length > FEW_BINS) continue;
        for (const [i, at] of xs.entries()) dot(context, x(at), y(ys[i] ?? 0), 2);
      }
      const nonFiniteSpansOf = (bins: Bin[]) =>
        bins.flatMap(({ from, to, odd }): NonFiniteSpan[] => (odd ? [[from, to, Number.NaN]] : []));
      const odd = shown.map(({ colour, bins }) => ({ colour, nonFinite: nonFiniteSpansOf(bins) }));
      markNonFinite(context, x, y, odd, compared);
    },
    [shown],
  );

  if (problem || (!bins.length && (busy || !window))) return <Blank {...{ problem, busy }} />;
  const pointed = cursor !== undefined;
  const slack = SLACK * (x[1] - x[0]);
  const readings = groups.map(({ bins }) => {
    if (!pointed) return bins.at(-1);
    const reaches =
      (bins[0]?.from ?? 0) - slack <= cursor && cursor <= (bins.at(-1)?.to ?? 0) + slack;
    return reaches ? nearest(bins, cursor) : undefined;
  });
  const { place, text, aside } = placesOf(readings, axis, cursor);
  const atEnd = !pointed && !window && !smoothing && groups.some(({ last }) => last);
  const most = (bins: Bin[]) => bins.reduce((most, { members }) => Math.max(most, members), 0);

  function textOf(bin: Bin | undefined, members: number): string {
    if (!bin) return "–";
    const finite = bin.members - bin.odd;
    if (!finite) return "not finite";
    const ends = bin.low < bin.high ? ` [${format.between(bin.low, bin.high)}]` : "";
    const some = finite < members ? `, ${finite} of ${format.plural(members, member)}` : "";
    return format.number(bin.mean) + (pointed || groups.length < 3 ? ends : "") + some;
  }

  return (
    <>
      <Plot
        label={label}
        x={{ range: x, kind: axis === "step" ? "whole" : "time", title: axis }}
        y={{ range: padded(y, log), kind: log ? "log" : "value", title: label }}
        sheet={() => [
          ["line", `first ${axis}`, `last ${axis}`, "mean", "least", "greatest", `${member}s`],
          ...shown.flatMap(({ name, bins }) =>
            bins.map((bin) => [name, bin.from, bin.to, bin.mean, bin.low, bin.high, bin.members]),
          ),
        ]}
        {...{ draw, busy }}
        cursor={pointed && place && place.from === place.to ? place.from : cursor}
        empty={!bins.length && EMPTY_ZOOM}
        onPoint={(point) => pointAt(axis, point?.[0])}
        onZoom={(range) => {
          if (!range) setAlone(undefined);
          zoomTo(axis, range);
        }}
      />
      <Legend
        {...{ pointed, alone }}
        onAlone={setAlone}
        items={groups.map((group, i) => ({
          ...group,
          value: atEnd ? (group.last ?? "–") : textOf(readings[i], most(group.bins)),
          aside: aside(readings[i]),
        }))}
      >
        <span class="place">
          {atEnd ? "last values" : (text ?? (pointed ? "no row here" : "no rows"))}
        </span>
        {most(bins) > 1 &&
          ` · mean of ${groups.length > 1 ? `the ${member}s` : format.plural(most(bins), member)}`}
        {most(bins) > 1 && !atEnd && " [least to greatest]"}
        {bins.some(({ from, to }) => from < to) &&
          ` · ${atEnd ? "lines " : ""}averaged over nearby rows`}
        {smoothing > 0 && " · smoothed"}
        {against && " · against the step"}
        {note}
        {log && bins.some(({ low }) => low <= 0) && " · values ≤ 0 left out"}
        {bins.some(({ odd }) => odd) && <span class="bad"> · some not finite, and not drawn</span>}
        {outlierNote(outliers)}
      </Legend>
    </>
  );
}

/** Changes when what is drawn of these bands does, however often their list is made anew. */
function useCells(bands: BandLine[]): object {
  const last = useMemo(() => ({ bands: [] as BandLine[] }), []);
  const same = (a: BandLine, b?: BandLine) =>
    a.cells === b?.cells && a.key === b.key && a.name === b.name && a.colour === b.colour;
  if (bands.length !== last.bands.length || !bands.every((each, i) => same(each, last.bands[i])))
    last.bands = bands;
  return last.bands;
}

const NO_CELLS: Float64Array[] = [];

interface ChainsProps extends Pick<Props, "id" | "label" | "log" | "compared"> {
  topics: LineTopic[];
  wide?: boolean;
}

const GROUP_FIELD = 8;

/** One band or, in a sweep, one for each group of lanes. */
function bandsOf(topic: LineTopic, at: number, cells: Float64Array[]): BandLine[] {
  const { name, colour } = topic;
  const groups = Object.entries(lanesOf(topic)?.groups ?? {});
  if (groups.length < 2) {
    return [{ key: `${at}`, name: name ?? "the mean", colour: colour ?? chainColour(0), cells }];
  }
  const parted = new Map(groups.map(([first]) => [+first, [] as Float64Array[]]));
  for (const cell of cells) parted.get(cell[GROUP_FIELD] ?? -1)?.push(cell);
  return groups.map(([first, label], nth) => ({
    key: `${at}.${first}`,
    name: name ? `${name} ${label}` : label,
    colour: colourAt(at * groups.length + nth),
    cells: parted.get(+first) ?? NO_CELLS,
  }));
}

/** Each topic over all the chains of its series. */
export function ChainBands({ topics, wide, ...chart }: ChainsProps) {
  const { axis, window, smoothing } = useTimeline();
  const bins = (wide ? BINS.wide : BINS.card) / 2;
  const { pictures, ...status } = usePictures<BandHead>(
    topics.map(({ feed, subject: { folder, leaf, part, element } }) => ({
      feed,
      subject: { kind: "band", folder, leaf, part, element, axis, window, smoothing, bins },
    })),
  );
  const bands = useMemo(
    () => topics.flatMap((topic, i) => bandsOf(topic, i, pictures[i]?.cells ?? NO_CELLS)),
    [pictures, ...naming(topics)],
  );
  const thinned = pictures.some((picture) => picture?.head.thinned);
  return (
    <BandChart
      {...{ ...chart, ...status, bands }}
      member={topics.some(lanesOf) ? "lane" : "chain"}
      note={thinned && " · evenly spaced steps only"}
    />
  );
}
