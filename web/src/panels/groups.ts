// A reduced heatmap's cells, each of which stands for a group of elements.

/** The values of the cells, and if they are `placed`, where each lies in its group. */
export function unplaced(numbers: Float64Array, placed: boolean) {
  if (!placed) return { values: numbers };
  return {
    values: numbers.filter((_, i) => i % 2 === 0),
    places: numbers.filter((_, i) => i % 2 === 1),
  };
}
