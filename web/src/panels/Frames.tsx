// An array that is an image or a video, from the pixels that the server made of it.

import type { ComponentChildren } from "preact";
import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import type { Pixels } from "../api";
import { inflate } from "../data/inflate";
import * as format from "../format";
import { stretchText } from "../plot/colours";

/** Up to this size, each pixel is a square. A larger picture is shrunk, which needs smoothing. */
const SMALL = 400;
const FASTEST_MS = 16;

interface Props {
  pixels: Pixels;
  label: string;
  onEnlarge?(): void;
}

interface BoxProps extends Pick<Props, "onEnlarge"> {
  small?: boolean;
  children: ComponentChildren;
}

export function PictureBox({ small, onEnlarge, children }: BoxProps) {
  const name = small ? "picture small" : "picture";
  if (!onEnlarge) return <div class={name}>{children}</div>;
  return (
    <button type="button" class={name} title="Enlarge" onClick={onEnlarge}>
      {children}
    </button>
  );
}

export function Frames({ pixels, label, onEnlarge }: Props) {
  const canvas = useRef<HTMLCanvasElement>(null);
  const [film, setFilm] = useState<Pixels & { bytes: ArrayBuffer }>();
  const [playing, setPlaying] = useState(() => !matchMedia("(prefers-reduced-motion)").matches);
  const [asked, setFrame] = useState(0);
  const { frames = 1, width = 1, height = 1, fps } = film ?? {};
  const frame = Math.min(asked, frames - 1);

  useEffect(() => {
    let wanted = true;
    inflate(pixels.data).then((bytes) => wanted && setFilm({ ...pixels, bytes }));
    return () => {
      wanted = false;
    };
  }, [pixels.data, pixels.width, pixels.frames, pixels.fps]);

  useLayoutEffect(() => {
    if (!film) return;
    const size = 4 * width * height;
    const image = new ImageData(new Uint8ClampedArray(film.bytes, frame * size, size), width);
    canvas.current?.getContext("2d")?.putImageData(image, 0, 0);
  }, [film, frame]);

  // By the clock, so that a slow browser skips frames and keeps the speed. Pausing ends it at once.
  useLayoutEffect(() => {
    if (!playing || !fps || frames < 2) return;
    const began = performance.now();
    const advance = () =>
      setFrame((frame + Math.round(((performance.now() - began) * fps) / 1000)) % frames);
    const timer = setInterval(advance, Math.max(1000 / fps, FASTEST_MS));
    return () => clearInterval(timer);
  }, [playing, film]);

  return (
    <>
      <PictureBox small={Math.max(width, height) <= SMALL} onEnlarge={onEnlarge}>
        <canvas ref={canvas} role="img" aria-label={label} {...{ width, height }} />
      </PictureBox>
      {frames > 1 && (
        <div class="slider">
          <button type="button" class="play" onClick={() => setPlaying(!playing)}>
            {playing ? "Pause" : "Play"}
          </button>
          <input
            type="range"
            aria-label="Frame"
            max={frames - 1}
            value={frame}
            onInput={({ currentTarget }) => {
              setPlaying(false);
              setFrame(currentTarget.valueAsNumber);
            }}
          />
          <span class="quiet frame">
            frame {frame + 1} of {frames}
          </span>
        </div>
      )}
    </>
  );
}

/** Says in what the picture is not simply the array. */
export function pixelNotes({ shape, shown, batch, stride, stretch, non_finite, fps }: Pixels) {
  return [
    ` · ${shape.join(" × ")}`,
    fps && ` · ${format.number(fps)} fps`,
    shown < batch && ` · the first ${format.count(shown)} of ${format.count(batch)}`,
    stride > 1 && ` · one pixel of each ${stride} × ${stride}`,
    stretch && stretchText(stretch),
    non_finite && <span class="bad"> · pink is not finite</span>,
  ];
}
