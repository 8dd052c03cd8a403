import type { Contrast } from "../api";
import { colourAt } from "../chains";

/** The groups in the order that was asked for. Each keeps its colour in any order. */
export function ranked({ groups, ranking }: Contrast) {
  const coloured = new Map(groups.map((each, at) => [each.key, { ...each, colour: colourAt(at) }]));
  return ranking.flatMap((key) => coloured.get(key) ?? []);
}
