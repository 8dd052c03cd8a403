import { CHAINS_AT_ONCE, chainColour } from "../chains";

const GOLDEN_ANGLE = 137.5;

/** The palette's first, and then hues that keep apart, in shades that suit both themes. */
export const colourAt = (place: number) =>
  place < CHAINS_AT_ONCE
    ? chainColour(place)
    : `hsl(${Math.round(place * GOLDEN_ANGLE) % 360} 62% ${42 + 9 * (place % 3)}%)`;
