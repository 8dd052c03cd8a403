// A run's leaves: the kind of each, its axes, and their labels.

import type { Leaf, MediaKind, Part, Range, SeriesLabels, SeriesLayout } from "./api";

/** The axes of a leaf that a plane shows. */
export interface Axes {
  down?: number;
  across: number;
  channel?: number;
}

/**
 * Decides a leaf's panel; see run/leafPanels.tsx.
 * `counts` are a histogram's. `media` were said to be text, a table, an image or a video, whereas
 * `image` and `images` are guesses.
 */
export type LeafKind =
  "media" | "empty" | "scalar" | "counts" | "vector" | "matrix" | "image" | "images";

/** A leaf, with its place in its run. */
export interface Entry extends Leaf {
  id: string;
  kind: LeafKind;
  media?: MediaKind;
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
  }: Pick<SeriesLayout, "folder" | "name"> & {
    leaves: (Leaf & { kind?: MediaKind | null })[];
    titles?: string[] | null;
  },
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
      media: leaf.kind ?? undefined,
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
  if (leaf.media) return "media";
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

const PICTURE = /(^|[^a-z])(image|img|picture|photo|frame|recon|reconstruction|digit)s?[_\d]*$/i;
const TENSOR = new RegExp(
  "kernel|weight|attention|attn|logit|embed|hessian|jacobian|activation|covariance|correlation|" +
    "(^|[^a-z])(param|parameter|grad|gradient|update|score|feature|hidden|cov|corr|posterior|w)s?($|[^a-z])",
  "i",
);

/**
 * A guess: channels last or first, beside two axes that are too long for a convolution's kernel. A
 * name that ends like a picture's wins, and then one that speaks of a model's insides.
 */
export function imageAxes(leaf: Leaf & { fullName?: string }): Axes | undefined {
  const { shape, dtype } = leaf;
  const name = (leaf.fullName ?? leaf.path).replace(/ \([^)]*\)$/, "");
  const named = PICTURE.test(name);
  if ((dtype !== "uint8" && !dtype.startsWith("float")) || (!named && TENSOR.test(name))) {
    return undefined;
  }
  const likely = named || dtype === "uint8";
  const last = shape.length - 1;
  const long = (...axes: number[]) => axes.every((axis) => (shape[axis] ?? 0) >= SMALLEST_IMAGE);
  const sized = (axis: number, ...sizes: number[]) => sizes.includes(shape[axis] ?? 0);
  if (sized(last, 1, 3, 4) && long(last - 2, last - 1)) {
    return { down: last - 2, across: last - 1, channel: last };
  }
  if (!long(last - 1, last)) return undefined;
  const plane = { down: last - 1, across: last };
  // Flax keeps a 3 × 3 convolution's kernel in the shape of three images with their channels first.
  const colour = sized(last - 2, 3) && (likely || !sized(last - 3, 3));
  const greyBatch = sized(last - 2, 1) && (shape[last - 3] ?? 0) > 1;
  if (colour || greyBatch) return { ...plane, channel: last - 2 };
  return likely ? plane : undefined;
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

export const wordsOf = (query: string) => query.toLowerCase().split(/\s+/).filter(Boolean);

export const hasWords = (name: string, words: string[]) =>
  words.every((word) => name.toLowerCase().includes(word));

/** Every word must be somewhere in the leaf's full name, or in the names or labels of its axes. */
export function matching<T extends Pick<Entry, "fullName" | "dims">>(
  entries: T[],
  query: string,
): T[] {
  const words = wordsOf(query);
  if (!words.length) return entries;
  return entries.filter(({ fullName, dims = [] }) =>
    words.every(
      (word) => fullName.toLowerCase().includes(word) || dims.some((d) => d && mentions(d, word)),
    ),
  );
}

export const naturally = new Intl.Collator(undefined, { numeric: true }).compare;
