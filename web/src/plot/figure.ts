// A chart as a figure that stands by itself: on white, with its title, its axes' names and a key.

import * as format from "../format";
import { ink, inLightTheme } from "../theme";
import type { Ramp } from "./colours";
import { type Drawing, FONT, frameOf, paint } from "./frame";
import { SvgCanvas, tag } from "./svg";

export interface Figure extends Drawing {
  /** What its colours stand for. */
  ramp?: Ramp;
}

export interface Caption {
  title: string;
  /** The name and the colour of each line. */
  key: [name: string, colour: string][];
}

/** At 96 to the inch, so that its text is of 7 points in a column of a paper. */
const PLOT = { width: 380, height: 240 };
const LINE = 16;
const SWATCH = 16;
const BAR = { width: 10, room: 70, stops: 16 };
const PNG_SCALE = 5;

export function svgOf(figure: Figure, caption: Caption): string {
  return inLightTheme(() => {
    const frame = frameOf(figure, PLOT.width, PLOT.height);
    const { left, top, wide, tall } = frame;
    const [plot, around] = [new SvgCanvas(), new SvgCanvas()];
    paint(plot, frame, figure.draw);
    around.strokeStyle = ink("--quiet");
    around.lineWidth = 0.75;
    around.rect(left, top, wide, tall);
    around.stroke();

    Object.assign(around, { font: FONT, fillStyle: ink("--text"), textAlign: "center" });
    const inside = left + wide + (figure.ramp ? BAR.room : LINE);
    const middle = Math.max(left + wide / 2, around.measureText(caption.title).width / 2);
    if (caption.title !== figure.y.title) around.fillText(caption.title, middle, -LINE / 4);
    let bottom = top + tall + 2 * LINE + 2;
    around.fillText(figure.x.title ?? "", left + wide / 2, bottom);
    const upright = new SvgCanvas();
    Object.assign(upright, { font: FONT, fillStyle: ink("--text"), textAlign: "center" });
    upright.fillText(figure.y.title ?? "", -top - tall / 2, -2);

    around.textAlign = "left";
    let [right, widest] = [Number.POSITIVE_INFINITY, Math.max(inside, 2 * middle - left)];
    for (const [name, colour] of caption.key) {
      const length = SWATCH + 4 + around.measureText(name).width;
      if (right + length > inside) [right, bottom] = [left, bottom + LINE];
      around.fillText(name, right + SWATCH + 4, bottom);
      around.fillStyle = ink(colour);
      around.fillRect(right, bottom - 5, SWATCH, 2.5);
      around.fillStyle = ink("--text");
      right += length + LINE;
      widest = Math.max(widest, right);
    }
    const bar = figure.ramp && colourBar(figure.ramp, around, left + wide + BAR.width, top, tall);

    const [width, height] = [Math.ceil(widest) + LINE + 4, bottom + LINE + 10];
    const content = [plot.markup, around.markup, bar ?? ""];
    content.push(tag("g", { transform: "rotate(-90)" }, upright.markup));
    return tag(
      "svg",
      {
        xmlns: "http://www.w3.org/2000/svg",
        "xmlns:xlink": "http://www.w3.org/1999/xlink",
        ...{ width, height, viewBox: `0 0 ${width} ${height}` },
        "font-family": "Helvetica, Arial, sans-serif",
      },
      tag("rect", { width, height, fill: "#fff" }) +
        tag("g", { transform: `translate(${LINE} ${LINE + 2})` }, content.join("\n")),
    );
  });
}

/** Writes the ends of its range on `labels`. */
function colourBar(ramp: Ramp, labels: SvgCanvas, x: number, y: number, height: number): string {
  labels.fillText(format.number(ramp.range[1], 3), x + BAR.width + 4, y + 8);
  labels.fillText(format.number(ramp.range[0], 3), x + BAR.width + 4, y + height);
  const stops = Array.from({ length: BAR.stops + 1 }, (_, i) =>
    tag("stop", { offset: i / BAR.stops, "stop-color": ramp.colour(i / BAR.stops) }),
  );
  return (
    tag("linearGradient", { id: "ramp", x1: 0, x2: 0, y1: 1, y2: 0 }, stops.join("")) +
    tag("rect", { x, y, width: BAR.width, height, fill: "url(#ramp)" })
  );
}

export async function pngOf(svg: string): Promise<Blob> {
  const image = new Image();
  image.src = `data:image/svg+xml,${encodeURIComponent(svg)}`;
  await image.decode();
  const canvas = new OffscreenCanvas(image.width * PNG_SCALE, image.height * PNG_SCALE);
  canvas.getContext("2d")?.drawImage(image, 0, 0, canvas.width, canvas.height);
  return canvas.convertToBlob();
}
