import { useMemo } from "preact/hooks";
import { type Address, linkTo } from "../address";
import type { Plane, PlaneHead } from "../api";
import * as format from "../format";
import { type Entry, subscript } from "../leaves";
import { type Topic, usePictures } from "../live/following";
import { canvasOf, imagePixels, imageRange } from "../plot/colours";
import { Blank } from "./Blank";
import { RepeatField, useRepeat } from "./Repeat";

interface Props extends Topic<Plane> {
  entry: Entry;
  /** The view of the image with this index. */
  viewOf(index: number[]): Address;
}

/** A batch of images, on one scale from black to white. */
export function ImageGrid({ feed, subject, entry, viewOf }: Props) {
  const { pictures, problem, busy } = usePictures<PlaneHead>([
    { feed, subject: { ...subject, repeat: useRepeat() } },
  ]);
  const [picture] = pictures;
  const { images, odd } = useMemo(() => {
    const values = picture?.cells[0]?.subarray(1);
    if (!picture || !values) return {};
    const { planes, shape } = picture.head;
    const [size, range] = [values.length / planes, imageRange(values, entry.dtype)];
    const images = Array.from({ length: planes }, (_, i) => {
      const pixels = imagePixels(values.subarray(i * size, (i + 1) * size), shape[2], range);
      return canvasOf(pixels, shape[1]).toDataURL();
    });
    return { images, odd: !values.every(Number.isFinite) };
  }, [picture]);

  if (!picture || !images) return <Blank {...{ problem, busy }} />;
  const { batch = 0, down, across, channel, index = [] } = subject;
  const axis = batch ?? 0;
  const [first, total] = [index[axis] ?? 0, entry.shape[axis] ?? 0];
  const [height, width] = picture.head.shape;
  const columns = Math.min(
    Math.ceil(Math.sqrt((1.7 * images.length * height) / width)),
    images.length,
  );
  const indexOf = (i: number) =>
    entry.shape.map((_, at) => (at === axis ? first + i : (index[at] ?? 0)));
  const sliced = (at: number) => [down, across, channel].includes(at);
  return (
    <>
      <div class="images" aria-busy={busy} style={{ "--columns": columns }}>
        {images.map((source, i) => {
          const name = subscript(
            entry,
            indexOf(i).map((place, at) => (sliced(at) ? ":" : place)),
          );
          return (
            <a key={i} title={name} {...linkTo(viewOf(indexOf(i)))}>
              <img src={source} alt={`${entry.title}${name}`} />
            </a>
          );
        })}
      </div>
      <p class="note">
        <RepeatField head={picture.head} />
        <span class="value">step {format.count(picture.head.step)}</span>
        {images.length < total
          ? ` · images ${first} to ${first + images.length - 1} of ${format.count(total)}`
          : ` · ${format.plural(total, "image")}`}
        {odd && <span class="bad"> · pink is not finite</span>}
      </p>
    </>
  );
}
