import { useCallback, useMemo } from "preact/hooks";
import { useKeyedField } from "../address";
import type { LinesHead, Range, Trace } from "../api";
import { type Topic, usePictures, useSource } from "../data/hooks";
import * as format from "../format";
import { padded } from "../plot/axes";
import { type Draw, Plot, type Point } from "../plot/Plot";
import { drawLines, drawnOf, STROKES } from "./drawLines";
import { everyRow, everySpan } from "./lineSheet";
import { rangeOf, settledPart, settledRange, useOutliers } from "./outliers";
import { Blank, EMPTY_ZOOM, Legend } from "./Panel";
import {
  lastReading,
  placesOf,
  placeText,
  type Reading,
  readingAt,
  samePlace,
  valueText,
} from "./readings";
import { axisRangeOf, BINS, pointAt, useCursor, useTimeline, zoomTo } from "./timeline";
import {
  dtypeOf,
  type Family,
  familiesOf,
  heights,
  type Line,
  type LineTopic,
  naming,
  type Placed,
  pathOf,
  type Span,
  scalarBeside,
  stepNear,
  stepsFor,
} from "./traces";

interface Props {
  /** Names it in the address. */
  id: string;
  label: string;
  topics: LineTopic[];
  log?: boolean;
  wide?: boolean;
  /** Whether its lines are of different runs. */
  compared?: boolean;
  /** A step to point out. */
  mark?: number;
  onStep?(step: number): void;
}

const EVERYWHERE: Range = [Number.NEGATIVE_INFINITY, Number.POSITIVE_INFINITY];

/** Follows the topics, and with them whatever else the address asks to have drawn. */
function useFamilies(topics: LineTopic[], bins: number) {
  const { axis, window, smoothing, against } = useTimeline();
  const useLines = (wanted: (Topic<Trace> | undefined)[], more: Partial<Trace> = {}) =>
    usePictures<LinesHead>(
      wanted.map(
        (topic) =>
          topic && { ...topic, subject: { ...topic.subject, axis, window, bins, ...more } },
      ),
    );
  const scalars = topics.map((topic) => (against ? scalarBeside(topic, against) : undefined));
  const values = useLines(topics);
  const smoothed = useLines(smoothing ? topics : [], { smoothing });
  const errors = useLines(
    topics.map(
      ({ feed, subject: { chains }, error }) =>
        error && { feed, subject: { kind: "lines", ...error, chains } },
    ),
  );
  const across = useLines(scalars);
  const all = [values, smoothed, errors, across];
  const families = useMemo(
    () =>
      topics.flatMap((topic, i) =>
        familiesOf(
          topic,
          i,
          {
            values: values.pictures[i]?.cells,
            smoothed: smoothed.pictures[i]?.cells,
            errors: errors.pictures[i]?.cells,
            across: against ? (across.pictures[i]?.cells ?? []) : undefined,
          },
          against,
        ),
      ),
    [...all.map(({ pictures }) => pictures), against, ...naming(topics)],
  );
  const scalar = scalars.find(Boolean);
  return {
    families,
    head: values.pictures.find(Boolean)?.head,
    busy: all.some(({ busy }) => busy),
    problem:
      against && !scalar
        ? `There is no scalar named ${against}. Choose another axis.`
        : all.find(({ problem }) => problem)?.problem,
    acrossDtype: scalar && dtypeOf(scalar),
  };
}

/** Whether its rows begin with a sampler's first iterations. */
function isOfAWarmup({ feed, subject }: LineTopic): boolean {
  const found = feed.view.roles?.series.find(({ folder }) => folder === subject.folder);
  return !!found?.role && !found.warmup_apart;
}

export function LineChart({ id, label, topics, log, wide, compared, mark, onStep }: Props) {
  const { axis, window, against } = useTimeline();
  const { families, head, busy, problem, acrossDtype } = useFamilies(
    topics,
    wide ? BINS.wide : BINS.card,
  );
  const [alone, setAlone] = useKeyedField("only", id);
  const [whole, outlierNote] = useOutliers(id);
  const cursor = useCursor(axis);
  const { lineRows } = useSource();
  const startsAChain = axis === "step" && !window && !against && topics.every(isOfAWarmup);

  const { shown, lines, reach, placed, x, y, outliers, early } = useMemo(() => {
    const chosen = families.filter(({ key }) => key === alone);
    const shown = chosen.length ? chosen : families;
    const ends = ({ spans }: Line) => spans.flatMap(({ first, last }) => [first[0], last[0]]);
    const reach = axisRangeOf(
      shown.flatMap(({ lines }) => lines.flatMap(ends)),
      window,
    );
    const lines = shown.flatMap((family) => drawnOf(family, reach));
    const placed = (against ? lines : []).flatMap((line) => {
      const { xs, ys } = pathOf(line);
      return xs
        .map((step, i): Placed => [line.placing(step), ys[i] ?? 0, step])
        .filter(([x, , step]) => Number.isFinite(x) && reach[0] <= step && step <= reach[1]);
    });
    const x = against ? axisRangeOf(placed.map(([x]) => x)) : reach;
    const values = lines.map(({ path, edges = [] }) =>
      [path, ...edges].flatMap((path) => heights(path, x)),
    );
    const { y, outliers } = rangeOf(label, values, { log, whole, compared });
    const settled = startsAChain ? lines.flatMap(({ path }) => heights(path, settledPart(x))) : [];
    const later = settledRange(y, settled, log);
    const range = padded((!whole && later) || y, log);
    return { shown, lines, reach, placed, x, y: range, outliers, early: !!later };
  }, [families, alone, log, whole, window?.join(), startsAChain]);
  const draw = useCallback<Draw>((...canvas) => drawLines(...canvas, lines, compared), [lines]);

  if (problem || !lines.length) return <Blank problem={problem} busy={busy} />;
  const read = (lines: Line[], at = cursor) =>
    at === undefined ? lastReading(lines, window ?? EVERYWHERE) : readingAt(lines, at, reach);
  const readings = families.map(({ lines }) => read(lines));
  const { place, text, aside } = placesOf(readings, axis, cursor);
  const pointed = cursor !== undefined;

  function textOf({ dtype, smoothed, errors }: Family, reading?: Reading): string {
    if (!reading) return "–";
    const beside = (lines: Line[]) => {
      const found = read(lines);
      return found && samePlace(found, reading) && Number.isFinite(found.low) ? found : undefined;
    };
    const [smooth, error] = [beside(smoothed), beside(errors)];
    return [
      valueText(reading, dtype, pointed),
      error && reading.from === reading.to ? ` ± ${valueText(error)}` : "",
      smooth ? ` (${valueText(smooth)})` : "",
      reading.replaced ? ", replaced" : "",
    ].join("");
  }

  function sheet() {
    if (!lineRows) return everySpan(shown, axis);
    const lines = topics.flatMap((topic) => {
      const name = topic.name ?? label;
      const error = topic.error && { ...topic, subject: { ...topic.subject, ...topic.error } };
      const all = [
        [name, topic],
        [`error of ${name}`, error],
        [`${against} of ${name}`, against ? scalarBeside(topic, against) : undefined],
      ] as const;
      return all.flatMap(([name, line]): [string, Topic<Trace>][] =>
        line ? [[name, { ...line, subject: { ...line.subject, axis, window } }]] : [],
      );
    });
    return everyRow(lineRows, lines);
  }

  // The splits of a chain share one entry of the legend, which is then half as long.
  const items = [...new Set(families.map(({ key }) => key))]
    .map((key) => families.flatMap((family, at) => (family.key === key ? at : [])))
    .map((own) => ({
      ...(families[own[0] ?? 0] as Family),
      value: own.map((at) => textOf(families[at] as Family, readings[at])).join(" / "),
      aside: own.map((at) => aside(readings[at])).find(Boolean),
    }));
  const strokes = topics
    .flatMap(({ name, split }) =>
      split === undefined ? [] : `${name} ${STROKES[split % STROKES.length]?.[0]}`,
    )
    .join(" / ");
  const unplaced =
    against &&
    lines.some(({ spans, placing }) =>
      spans.some(({ first, last }) => Number.isNaN(placing(first[0]) + placing(last[0]))),
    );
  const scalar = shown.find(({ across }) => across?.lines.length)?.across;
  const onAxis = (at?: number) => (at === undefined || !against ? at : scalar?.placing(at));
  const stepOf = (point: Point) => (against ? stepNear(placed, point, x, y) : point[0]);
  const there = scalar && place && read(scalar.lines, place.to);
  const empty =
    !busy && (against ? !placed.length : shown.every(({ lines }) => !lastReading(lines, reach)));
  return (
    <>
      <Plot
        label={label}
        x={{
          range: x,
          kind: against ? "value" : axis === "step" ? "whole" : "time",
          title: against ?? axis,
        }}
        y={{
          range: y,
          kind: log ? "log" : "value",
          title: strokes ? `${label} (${strokes})` : label,
        }}
        {...{ draw, busy, sheet }}
        cursor={onAxis(pointed && place && place.from === place.to ? place.from : cursor)}
        mark={axis === "step" ? onAxis(mark) : undefined}
        empty={empty && (window ? EMPTY_ZOOM : `${against} has no rows at these steps.`)}
        onPoint={(point) => pointAt(axis, point && stepOf(point))}
        onPick={(point) => {
          const at = stepOf(point);
          const { place } = placesOf(
            shown.map(({ lines }) => read(lines, at)),
            axis,
            at,
          );
          if (axis === "step" && place)
            onStep?.(Math.min(Math.max(Math.round(at), place.from), place.to));
        }}
        onZoom={(range) => {
          if (!range) setAlone(undefined);
          zoomTo(axis, range && against ? stepsFor(placed, range, x, reach) : range);
        }}
      />
      <Legend {...{ pointed, alone }} onAlone={setAlone} items={items}>
        {strokes && <bdi>{strokes} · </bdi>}
        <span class="place">{text ?? (pointed ? "no row here" : "no rows")}</span>
        {there && place && (
          <>
            {" · "}
            <bdi>{against}</bdi> {valueText(there, acrossDtype, pointed)}
            {!samePlace(there, place) && ` (${placeText(there, axis)})`}
          </>
        )}
        <LineNotes families={shown} {...{ head, log, pointed }} />
        {unplaced && !window && <bdi> · steps beyond those of {against} left out</bdi>}
        {outlierNote(outliers, early)}
      </Legend>
    </>
  );
}

interface LineNotesProps {
  families: Family[];
  head?: LinesHead;
  log?: boolean;
  pointed: boolean;
}

function LineNotes({ families, head, log, pointed }: LineNotesProps) {
  const { axis, window } = useTimeline();
  const { rows, nonFinite, reduced, hidden, replaced } = useMemo(() => {
    // In a zoom, the outermost spans hold everything beyond it.
    const inside = ({ first, last }: Span) =>
      !window || (window[0] <= last[0] && first[0] <= window[1]);
    const spansOf = ({ lines }: Family) =>
      lines.flatMap((line) => (line.replaced ? [] : line.spans.filter(inside)));
    const spans = families.flatMap(spansOf);
    const sources = new Map(families.map((family) => [family.source, family]));
    const lines = families.flatMap((family) => family.lines);
    return {
      rows: [...sources.values()].flatMap(spansOf).reduce((sum, span) => sum + span.rows, 0),
      nonFinite: spans.reduce((sum, span) => sum + span.nonFinite, 0),
      reduced: spans.some((span) => span.rows > 1),
      hidden: spans.some((span) => span.low[1] <= 0),
      replaced: lines.some((line) => line.replaced),
    };
  }, [families]);
  const width = head?.width ?? 1;
  const bin =
    axis === "step"
      ? width > 1
        ? format.plural(width, "step")
        : "step"
      : `${format.number(width, 2)} s`;
  return (
    <>
      {!window && [" · ", <span class="rows">{format.plural(rows, "row")}</span>]}
      {head?.loading && " so far"}
      {reduced && !pointed && ` · min and max of each ${bin}`}
      {replaced && " · earlier attempts dashed"}
      {log && hidden && " · values ≤ 0 left out"}
      {nonFinite > 0 && <span class="bad"> · {format.count(nonFinite)} not finite</span>}
    </>
  );
}
