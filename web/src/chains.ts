import type { ChainRanges } from "./api";

/** As many as there are colours. */
export const CHAINS_AT_ONCE = 8;

export const chainColour = (chain: number) =>
  `--chain-${((chain % CHAINS_AT_ONCE) + CHAINS_AT_ONCE) % CHAINS_AT_ONCE}`;

/** Far from the chains' colours, and from both themes' backgrounds. */
const FURTHER = ["#8f56e0", "#e0305e", "#96643c", "#6fbf2a", "#d63fd6", "#14b8c4"];
const GOLDEN_ANGLE = 137.5;

/** For lines that are not chains, and may be many. */
export const colourAt = (place: number) =>
  place < CHAINS_AT_ONCE
    ? chainColour(place)
    : (FURTHER[place - CHAINS_AT_ONCE] ??
      `hsl(${Math.round(place * GOLDEN_ANGLE) % 360} 62% ${42 + 9 * (place % 3)}%)`);

export const countChains = (ranges: ChainRanges) =>
  ranges.reduce((sum, [first, last]) => sum + last - first + 1, 0);

/** Where a chain stands among all. One that is not there counts as the first. */
export function positionOf(ranges: ChainRanges, chain: number | undefined): number {
  let before = 0;
  for (const [first, last] of ranges) {
    if (chain !== undefined && first <= chain && chain <= last) return before + chain - first;
    before += last - first + 1;
  }
  return 0;
}

export const chainAt = (ranges: ChainRanges, position: number) =>
  chainsAround(ranges, position)[position % CHAINS_AT_ONCE] ?? 0;

/** The chains that are shown together with the one at `position` among all. */
export function chainsAround(ranges: ChainRanges, position: number): number[] {
  let skip = position - (position % CHAINS_AT_ONCE);
  const chains: number[] = [];
  for (const [first, last] of ranges) {
    for (let chain = first + skip; chain <= last && chains.length < CHAINS_AT_ONCE; chain++) {
      chains.push(chain);
    }
    skip = Math.max(0, skip - (last - first + 1));
  }
  return chains;
}
