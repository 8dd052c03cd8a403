import type { Contrast } from "../api";
import { CHAINS_AT_ONCE, chainColour } from "../chains";

/** Far from the chains' colours, and from both themes' backgrounds. */
const FURTHER = ["#8f56e0", "#e0305e", "#96643c", "#6fbf2a", "#d63fd6", "#14b8c4"];
const GOLDEN_ANGLE = 137.5;

export const colourAt = (place: number) =>
  place < CHAINS_AT_ONCE
    ? chainColour(place)
    : (FURTHER[place - CHAINS_AT_ONCE] ??
      `hsl(${Math.round(place * GOLDEN_ANGLE) % 360} 62% ${42 + 9 * (place % 3)}%)`);

/** The groups in the order that was asked for. Each keeps its colour in any order. */
export function ranked({ groups, ranking }: Contrast) {
  const coloured = new Map(groups.map((each, at) => [each.key, { ...each, colour: colourAt(at) }]));
  return ranking.flatMap((key) => coloured.get(key) ?? []);
}
