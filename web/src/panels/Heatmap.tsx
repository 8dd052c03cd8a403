import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import * as format from "../format";
import { grid, pixels, RAMP } from "./grid";
import type { Picture } from "./Panel";

const GRADIENT = `linear-gradient(to top, ${RAMP.map((stop) => `rgb(${stop.join()})`).join()})`;

export function Heatmap({ head, cells, shape }: Picture & { shape: number[] }) {
  const canvas = useRef<HTMLCanvasElement>(null);
  const [hover, setHover] = useState<[number, number] | null>(null);
  const map = useMemo(() => grid(head, cells), [head, cells]);
  const { width, height, steps } = map;

  useLayoutEffect(() => {
    canvas.current?.getContext("2d")?.putImageData(new ImageData(pixels(map), map.width), 0, 0);
  }, [map]);

  const vector = head.kind === "vector";
  const [down, across] = head.group ?? [1, 1];
  const columns = shape.at(-1) ?? 1;
  const rows = shape.reduce((a, b) => a * b) / columns;
  const lastStep = steps.at(-1) ?? 0;

  function pointed([right, below]: [number, number]): string {
    const x = Math.min(Math.floor(right * width), width - 1);
    const y = Math.min(Math.floor(below * height), height - 1);
    const index = vector ? y * across : `${y * down}, ${x * across}`;
    const value = format.number(map.values[y * width + x] ?? Number.NaN, 6);
    return `step ${format.count(steps[x] ?? 0)} · [${index}] = ${value}`;
  }

  return (
    <>
      <div class="plot heatmap">
        <div class="axis down">
          <span>0</span>
          <span>{(vector ? columns : rows) - 1}</span>
        </div>
        <canvas
          ref={canvas}
          width={width}
          height={height}
          onPointerMove={({ offsetX, offsetY, currentTarget: { clientWidth, clientHeight } }) =>
            setHover([Math.max(offsetX, 0) / clientWidth, Math.max(offsetY, 0) / clientHeight])
          }
          onPointerLeave={() => setHover(null)}
        />
        <div class="ramp" style={{ background: GRADIENT }} />
        <div class="axis scale">
          <span class="high">{map.low <= map.high && format.number(map.high, 3)}</span>
          <span class="low">{map.low <= map.high && format.number(map.low, 3)}</span>
        </div>
        <div class="axis across">
          <span>
            {vector ? format.count(Math.floor((steps[0] ?? 0) / head.width) * head.width) : 0}
          </span>
          <span>{vector ? "step" : "column"}</span>
          <span>{vector ? format.count(lastStep) : columns - 1}</span>
        </div>
      </div>
      <p class="note">
        <span class="value">{hover ? pointed(hover) : `step ${format.count(lastStep)}`}</span>
        {vector && head.width > 1 && ` · last row of each ${format.count(head.width)} steps`}
        {down * across > 1 && ` · means of ${vector ? across : `${down} × ${across}`}`}
        {shape.length > 2 && " · leading axes run down"}
        {map.nonFinite && <span class="bad"> · red is not finite</span>}
      </p>
    </>
  );
}
