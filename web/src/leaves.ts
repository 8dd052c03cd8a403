// A run's leaves: the kind of each, its axes, and their labels.

import type { Leaf, Part, Range, SeriesLabels, SeriesLayout } from "./api";

/** The axes of a leaf that a plane shows. */
export interface Axes {
  down?: number;
  across: number;
  channel?: number;
}

/** Decides a leaf's panel; see run/leafPanels.tsx. `counts` are a histogram's. */
export type LeafKind = "empty" | "scalar" | "counts" | "vector" | "matrix" | "image" | "images";

/** A leaf, with its place in its run. */
export interface Entry extends Leaf {
  id: string;
  kind: LeafKind;
  folder: string;
  index: number;
  series: string;
  /** Its path, or the series' name for a bare array. */
  title: string;
  fullName: string;
  /** If it holds a histogram's counts, the leaves with the ends of their range. */
  bounds?: Range;
  /** For each axis, its name and the labels of its positions, where the run has them. */
  dims?: (Dimension | undefined)[];
}

interface Dimension {
  name: string;
  labels?: string[];
}

export const leafId = (folder: string, index: number) => `${folder}:${index}`;

export const fullNameOf = ({ name }: { name: string }, { path }: Leaf) =>
  path ? `${name}/${path}` : name;

const MOST_COUNTS = 512;

export function entriesOf(
  {
    folder,
    name,
    leaves,
    titles,
  }: Pick<SeriesLayout, "folder" | "name"> & { leaves: Leaf[]; titles?: string[] | null },
  labels?: SeriesLabels | null,
): Entry[] {
  const coords = new Map(Object.entries(labels?.coords ?? {}));
  const scalars = new Map(leaves.flatMap((leaf, i) => (leaf.shape.length ? [] : [[leaf.path, i]])));
  return leaves.map((leaf, index) => {
    const path = titles?.[index] ?? leaf.path;
    const stem = leaf.path.match(/^(.*\/|)histogram$/)?.[1];
    const [low, high] = [scalars.get(`${stem}min`), scalars.get(`${stem}max`)];
    const counts = stem !== undefined && leaf.shape.length === 1 && sizeOf(leaf) <= MOST_COUNTS;
    const entry: Omit<Entry, "kind"> = {
      ...leaf,
      id: leafId(folder, index),
      folder,
      index,
      series: name,
      title: path || name,
      fullName: fullNameOf({ name }, { ...leaf, path }),
      bounds: counts && low !== undefined && high !== undefined ? [low, high] : undefined,
      dims: labels?.dims[index]?.map((name) =>
        name === null ? undefined : { name, labels: coords.get(name) },
      ),
    };
    return { ...entry, kind: kindOf(entry) };
  });
}

function kindOf(leaf: Omit<Entry, "kind">): LeafKind {
  if (sizeOf(leaf) <= 1) return sizeOf(leaf) ? "scalar" : "empty";
  if (leaf.bounds) return "counts";
  if (longAxes(leaf).length === 1) return "vector";
  if (!imageAxes(leaf)) return "matrix";
  return batchAxis(leaf) === undefined ? "image" : "images";
}

export const sizeOf = ({ shape }: Leaf) => shape.reduce((a, b) => a * b, 1);
export const isScalar = ({ kind }: Entry) => kind === "scalar";
export const isComplex = ({ dtype }: Leaf) => dtype.startsWith("complex");
export const longAxes = ({ shape }: Leaf) =>
  shape.flatMap((size, axis) => (size > 1 ? [axis] : []));

/** The first is shown unless another is asked for. An energy is real; a wave function is not. */
export function partsOf(leaf: Leaf): [Part, ...Part[]] {
  if (!isComplex(leaf)) return ["real"];
  return sizeOf(leaf) === 1
    ? ["real", "imaginary", "modulus", "phase"]
    : ["modulus", "phase", "real", "imaginary"];
}

/** As in `[Aitkin, 2, :]`. A text stands for itself. */
export const subscript = (entry: Entry, index: (number | string)[]) =>
  `[${index.map((at, axis) => (typeof at === "number" ? labelAt(entry, axis, at) : at)).join(", ")}]`;

const SMALLEST_IMAGE = 8;

/** Channels last or first, beside two axes that are too long for a convolution's kernel. */
export function imageAxes(leaf: Leaf & { fullName?: string }): Axes | undefined {
  const { shape, dtype } = leaf;
  if (dtype !== "uint8" && (!dtype.startsWith("float") || /kernel|weight/i.test(leaf.path)))
    return undefined;
  const last = shape.length - 1;
  const long = (...axes: number[]) => axes.every((axis) => (shape[axis] ?? 0) >= SMALLEST_IMAGE);
  const sized = (axis: number, ...sizes: number[]) => sizes.includes(shape[axis] ?? 0);
  if (sized(last, 1, 3, 4) && long(last - 2, last - 1)) {
    return { down: last - 2, across: last - 1, channel: last };
  }
  // Flax keeps a 3 × 3 convolution's kernel in the shape of three images with their channels first.
  const first = sized(last - 2, 3) && (dtype === "uint8" || !sized(last - 3, 3));
  if (first && long(last - 1, last)) return { down: last - 1, across: last, channel: last - 2 };
  const grey = dtype === "uint8" || /(^|[/_])(image|img)s?$/i.test(leaf.fullName ?? leaf.path);
  return grey && long(last - 1, last) ? { down: last - 1, across: last } : undefined;
}

/** Of a batch of images, the axis that counts them. */
export function batchAxis(leaf: Leaf): number | undefined {
  const image = imageAxes(leaf);
  return image && longAxes(leaf).findLast((axis) => !Object.values(image).includes(axis));
}

export function matrixAxes(leaf: Leaf): Axes {
  const axes = longAxes(leaf);
  return { down: axes.at(-2), across: axes.at(-1) ?? 0 };
}

export function unravel(element: number, shape: number[]): number[] {
  let rest = element;
  return shape
    .toReversed()
    .map((size) => {
      const at = rest % size;
      rest = Math.floor(rest / size);
      return at;
    })
    .reverse();
}

export const ravel = (index: number[], shape: number[]) =>
  shape.reduce((flat, size, axis) => flat * size + (index[axis] ?? 0), 0);

/** What a position along an axis is called: its label, or else its number. */
const labelAt = ({ dims }: Pick<Entry, "dims">, axis: number, at: number) =>
  dims?.[axis]?.labels?.[at] ?? `${at}`;

/** The labels of an element, given by its index in the flattened leaf. */
const labelsOf = (entry: Entry, element: number) =>
  unravel(element, entry.shape).map((at, axis) => labelAt(entry, axis, at));

/** Such as `z[Aitkin]`, as the server names it. */
export const elementName = (entry: Entry, element: number) =>
  entry.shape.length ? `${entry.title}[${labelsOf(entry, element)}]` : entry.title;

/** For a chart's axis that runs along one axis of a leaf, or without `axis` along all its elements. */
export function tickLabels(entry: Entry, axis?: number): ((at: number) => string) | undefined {
  const dims = entry.dims?.filter((_, at) => axis === undefined || at === axis);
  if (!dims?.some((each) => each?.labels)) return undefined;
  return (at) => (axis === undefined ? `${labelsOf(entry, at)}` : labelAt(entry, axis, at));
}

export const axisName = ({ dims }: Entry, axis: number) => dims?.[axis]?.name ?? `axis ${axis}`;

const searched = new WeakMap<string[], string>();

function mentions({ name, labels }: Dimension, word: string): boolean {
  if (labels && !searched.has(labels)) searched.set(labels, labels.join(" ").toLowerCase());
  return name.toLowerCase().includes(word) || !!(labels && searched.get(labels)?.includes(word));
}

/** Every word must be somewhere in the leaf's full name, or in the names or labels of its axes. */
export function matching<T extends Pick<Entry, "fullName" | "dims">>(
  entries: T[],
  query: string,
): T[] {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  if (!words.length) return entries;
  return entries.filter(({ fullName, dims = [] }) =>
    words.every(
      (word) => fullName.toLowerCase().includes(word) || dims.some((d) => d && mentions(d, word)),
    ),
  );
}

export const naturally = new Intl.Collator(undefined, { numeric: true }).compare;
