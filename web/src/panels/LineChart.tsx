import { useCallback, useMemo, useState } from "preact/hooks";
import type { LinesHead, Range, Trace } from "../api";
import { chainColour } from "../chains";
import * as format from "../format";
import { type Topic, usePictures } from "../live/following";
import { extent, padded } from "../plot/axes";
import { type Draw, Plot } from "../plot/Plot";
import { Blank } from "./Blank";
import { type Drawn, drawLines } from "./drawLines";
import { type AxisName, pointAt, useCursor, useTimeline, zoomTo } from "./timeline";
import { heights, linesOf, pathOf, type Span, smoothed, spanAt, within } from "./traces";

export interface LineTopic extends Topic<Trace> {
  /** Otherwise each line has its chain's. */
  name?: string;
  colour?: string;
}

interface Props {
  label: string;
  topics: LineTopic[];
  log?: boolean;
  wide?: boolean;
  /** A step to point out. */
  mark?: number;
  onStep?(step: number): void;
}

/** One chain of one topic: its attempts and laps, oldest first. */
interface Family {
  key: string;
  name: string;
  colour: string;
  lines: Drawn[];
}

const BINS = { card: 512, wide: 1024 };
const SLACK = 0.01;

export function LineChart({ label, topics, log, wide, mark, onStep }: Props) {
  const { axis, window, smoothing } = useTimeline();
  const bins = wide ? BINS.wide : BINS.card;
  const { pictures, problem, busy } = usePictures<LinesHead>(
    topics.map(({ feed, subject }) => ({ feed, subject: { ...subject, axis, window, bins } })),
  );
  const [alone, setAlone] = useState<string>();
  const cursor = useCursor(axis);

  const families = useMemo(
    () =>
      topics.flatMap((topic, i) =>
        familiesOf(topic, i, pictures[i]?.cells ?? [], smoothing, window?.[0]),
      ),
    [pictures, smoothing],
  );
  const { lines, x, y } = useMemo(() => {
    const chosen = families.find(({ key }) => key === alone);
    const all = chosen ? chosen.lines : families.flatMap((family) => family.lines);
    const x = window ?? reach(all);
    const lines = all.map((line) => ({ ...line, path: within(line.path, x) }));
    return {
      lines,
      x,
      y: extent(
        lines.flatMap(({ path }) => heights(path, x)),
        log,
      ),
    };
  }, [families, alone, log, window?.join()]);
  const draw = useCallback<Draw>((...canvas) => drawLines(...canvas, lines), [lines]);

  if (!lines.length) return <Blank problem={problem} busy={busy} />;
  const bySteps = axis === "step";
  // A reading under the cursor is long, and the colour says whose it is.
  const cramped = families.length > 2 && !topics[0]?.name;
  const named = families.length > 1 && !(cramped && cursor !== undefined);
  return (
    <>
      <Plot
        label={label}
        x={{ range: x, kind: bySteps ? "whole" : "time" }}
        y={{ range: padded(y, log), kind: log ? "log" : "value" }}
        {...{ draw, busy, cursor }}
        mark={bySteps ? mark : undefined}
        onPoint={(point) => pointAt(axis, point?.[0])}
        onPick={([step]) => bySteps && onStep?.(Math.round(step))}
        onZoom={(range) => zoomTo(axis, range)}
      />
      <div class="legend">
        {families.map(({ key, name, colour, lines }) => (
          <button
            type="button"
            key={key}
            title={`Show only ${/^-?\d+$/.test(name) ? `chain ${name}` : name}`}
            aria-pressed={key === alone}
            onClick={() => setAlone(key === alone ? undefined : key)}
          >
            <i style={{ background: `var(${colour})` }} />
            {named && <bdi class="quiet">{name}:</bdi>}
            <span class="value">{reading(lines, cursor, SLACK * (x[1] - x[0]), cramped)}</span>
          </button>
        ))}
      </div>
      <Note {...{ lines, axis, cursor, log }} window={window} head={pictures.find(Boolean)?.head} />
    </>
  );
}

function familiesOf(
  topic: LineTopic,
  at: number,
  cells: Float64Array[],
  smoothing: number,
  from?: number,
) {
  const families = new Map<number, Family>();
  linesOf(cells).forEach((line, i, all) => {
    const { chain } = line;
    const { name = String(chain), colour = chainColour(chain) } = topic;
    const family = families.get(chain) ?? { key: `${at} ${chain}`, name, colour, lines: [] };
    families.set(chain, family);
    const smooth = smoothing ? smoothed(line, smoothing, from) : undefined;
    const earlier =
      line.replaced || (all[i + 1]?.chain === chain && all[i + 1]?.attempt === line.attempt);
    family.lines.push({ ...line, colour, earlier, path: pathOf(line), smooth });
  });
  return [...families.values()];
}

function reach(lines: Drawn[]): Range {
  const [low, high] = extent(lines.flatMap(({ path }) => extent(path.xs) ?? [])) ?? [0, 0];
  return low < high ? [low, high] : [low - 1, high + 1];
}

function reading(
  lines: Drawn[],
  cursor: number | undefined,
  slack: number,
  cramped: boolean,
): string {
  const latest = lines.at(-1);
  const [line, at] = (cursor === undefined ? [latest, -1] : spanAt(lines, cursor, slack)) ?? [];
  const span = line?.spans.at(at ?? 0);
  if (!span) return "–";
  const smooth = cramped ? undefined : (line as Drawn).smooth?.ys.at(at ?? 0);
  const text = spanText(span, cursor !== undefined, smooth, cramped);
  return line?.replaced ? `${text}, replaced` : text;
}

function spanText(span: Span, pointed: boolean, smooth: number | undefined, cramped: boolean) {
  const suffix = smooth === undefined ? "" : ` (${format.number(smooth)})`;
  if (!pointed) return format.number(span.last[1]) + suffix;
  if (span.nonFinite) return format.number(span.odd[1]);
  const [low, high] = [span.low[1], span.high[1]];
  if (low === high) return format.number(low, 7) + suffix;
  return `${format.number(low, 3)}${cramped ? "…" : " to "}${format.number(high, 3)}`;
}

interface NoteProps {
  lines: Drawn[];
  axis: AxisName;
  cursor?: number;
  log?: boolean;
  window?: Range;
  head?: LinesHead;
}

function Note({ lines, axis, cursor, log, window, head }: NoteProps) {
  const { rows, nonFinite, reduced, hidden, last } = useMemo(() => {
    // In a zoom, the outermost spans hold everything beyond it.
    const inside = ({ first, last }: Span) =>
      !window || (window[0] <= last[0] && first[0] <= window[1]);
    const spans = lines.flatMap((line) => (line.replaced ? [] : line.spans.filter(inside)));
    const ends = lines.flatMap((line) => (line.earlier ? [] : [line.spans.at(-1)?.last[0] ?? 0]));
    return {
      rows: spans.reduce((sum, span) => sum + span.rows, 0),
      nonFinite: spans.reduce((sum, span) => sum + span.nonFinite, 0),
      reduced: spans.some((span) => span.rows > 1),
      hidden: spans.some((span) => span.low[1] <= 0),
      last: Math.max(...ends),
    };
  }, [lines]);
  const at = cursor ?? last;
  const width = head?.width ?? 1;
  const bin = axis === "step" ? format.plural(width, "step") : `${format.number(width, 2)} s`;
  const again = [
    lines.some((line) => line.replaced) && "attempts",
    lines.some((line) => line.earlier && !line.replaced) && "laps",
  ].filter(Boolean);
  return (
    <p class="note">
      {axis === "step" ? `step ${format.count(at)}` : `at ${format.clock(at, 2)}`}
      {!window && [" · ", <span class="rows">{format.plural(rows, "row")}</span>]}
      {head?.loading && " so far"}
      {reduced && ` · min and max of each ${bin}`}
      {again.length > 0 && ` · earlier ${again.join(" and ")} dashed`}
      {log && hidden && " · values ≤ 0 left out"}
      {nonFinite > 0 && <span class="bad"> · {format.count(nonFinite)} not finite</span>}
    </p>
  );
}
