// One run that blows up would press all the others onto the floor of a comparison's chart.

import type { Range } from "../api";
import * as format from "../format";
import { extent } from "../plot/axes";
import { useSwitch } from "./Panel";

/** Of any other scalar, such as a reward, the line that rises far above the rest may be the best. */
const LOWER_IS_BETTER = /loss|error|norm|nll|energy|cost|objective|perplexity/i;
/** In heights of the middle line. */
const FAR = 3;

/** The greatest value of the lines that have not blown up, and how many have. */
function ceilingOf(name: string, lines: number[][]): [top: number, outliers: number] {
  const drawn = lines.flatMap((values) => {
    const range = extent(values);
    return range ? [{ low: range[0], high: range[1], ended: !values.every(Number.isFinite) }] : [];
  });
  const highs = drawn.map(({ high }) => high).sort((a, b) => a - b);
  const middle = highs[(highs.length - 1) >> 1] ?? 0;
  const far = FAR * Math.max(Math.abs(middle), ...drawn.map(({ low }) => middle - low));
  const sound = drawn.filter(
    ({ low, high, ended }) => high <= middle + far || (high - low <= far && !ended),
  );
  if (!far || sound.length === drawn.length || !LOWER_IS_BETTER.test(name))
    return [Number.POSITIVE_INFINITY, 0];
  return [Math.max(...sound.map(({ high }) => high)), drawn.length - sound.length];
}

/** The range of the y axis for these lines, and how many of them leave it unless it is `whole`. */
export function rangeOf(
  name: string,
  lines: number[][],
  { log, whole, compared }: { log?: boolean; whole: boolean; compared?: boolean },
): { y?: Range; outliers: number } {
  const [top, outliers] = compared ? ceilingOf(name, lines) : [Number.POSITIVE_INFINITY, 0];
  const values = lines.flat();
  return { y: extent(whole ? values : values.filter((value) => value <= top), log), outliers };
}

const FIRST_ITERATIONS = { share: 0.1, most: 50 };

/** The part of a chain's steps that sets its chart's scale: a sampler starts far from the rest. */
export const settledPart = ([from, to]: Range): Range => [
  from + Math.min(FIRST_ITERATIONS.share * (to - from), FIRST_ITERATIONS.most),
  to,
];

/** The range of the `settled` values, if the others would press them flat. */
export function settledRange(whole: Range | undefined, settled: number[], log?: boolean) {
  const height = ([low, high]: Range) => (log ? Math.log(high / low) : high - low);
  const range = extent(settled, log);
  return whole && range && height(range) > 0 && height(whole) > FAR * height(range)
    ? range
    : undefined;
}

/** Whether a chart's axis is to span its outliers too, and what its note says of them. */
export function useOutliers(id: string) {
  const [whole, button] = useSwitch("whole", id, "Let the axis span every line", "fit all");
  const note = (outliers: number, early = false) =>
    (outliers > 0 || early) && (
      <>
        {" · "}
        {early ? (
          `the first steps ${whole ? "set" : "are off"} the scale`
        ) : (
          <span class="warn">
            {format.plural(outliers, "line")} {whole ? "far above the rest" : "off the top"}
          </span>
        )}{" "}
        {button}
      </>
    );
  return [whole, note] as const;
}
