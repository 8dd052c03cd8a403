// A canvas that writes SVG, so that the code which paints a chart also makes its vector figure.

/** All that a chart may paint with. */
export interface Canvas
  extends Pick<
    CanvasRenderingContext2D,
    | "fillStyle"
    | "strokeStyle"
    | "lineWidth"
    | "lineJoin"
    | "globalAlpha"
    | "font"
    | "textAlign"
    | "textBaseline"
    | "imageSmoothingEnabled"
    | "setLineDash"
    | "beginPath"
    | "moveTo"
    | "lineTo"
    | "rect"
    | "fillRect"
    | "measureText"
  > {
  /** Only whole circles. */
  arc(x: number, y: number, radius: number, from: 0, to: number): void;
  fill(): void;
  stroke(): void;
  clip(): void;
  fillText(text: string, x: number, y: number): void;
  drawImage(image: HTMLCanvasElement, ...place: Rectangle): void;
  drawImage(image: HTMLCanvasElement, ...partAndPlace: [...Rectangle, ...Rectangle]): void;
}

type Rectangle = [x: number, y: number, width: number, height: number];
type Attributes = Record<string, string | number | undefined>;

const ANCHORS = { left: "start", start: "start", center: "middle", right: "end", end: "end" };
/** Editors of figures ignore `dominant-baseline`, so text is moved by this share of its size. */
const TO_THE_MIDDLE = 0.35;
/** Viewers smooth a picture whatever it asks for, which shows less once its cells are this large. */
const CELL_PIXELS = 8;
const LONGEST_SIDE = 1024;

const rounded = (value: number) => Math.round(value * 100) / 100;

// biome-ignore lint/suspicious/noControlCharactersInRegex: XML has no way to write them
const UNWRITABLE = /[\x00-\x1f\ufffe\uffff\p{Surrogate}]/gu;
const escaped = (text: string) =>
  text.replace(/[&<>"]/g, (sign) => `&#${sign.charCodeAt(0)};`).replace(UNWRITABLE, " ");

/** `content` is markup. */
export function tag(name: string, attributes: Attributes, content = ""): string {
  const given = Object.entries(attributes).flatMap(([key, value]) =>
    value === undefined
      ? []
      : ` ${key}="${typeof value === "number" ? rounded(value) : escaped(value)}"`,
  );
  return `<${name}${given.join("")}>${content}</${name}>`;
}

export class SvgCanvas implements Canvas {
  fillStyle = "#000";
  strokeStyle = "#000";
  lineWidth = 1;
  lineJoin: CanvasLineJoin = "miter";
  globalAlpha = 1;
  font = "10px sans-serif";
  textAlign: CanvasTextAlign = "left";
  textBaseline: CanvasTextBaseline = "alphabetic";
  imageSmoothingEnabled = false;
  private dashes: number[] = [];
  private path = "";
  private free: string[] = [];
  private clipped?: string[];
  private ruler = document.createElement("canvas").getContext("2d") as CanvasRenderingContext2D;

  get markup(): string {
    const clipped =
      this.clipped && tag("g", { "clip-path": "url(#plot)" }, this.clipped.join("\n"));
    return [...this.free, clipped ?? ""].join("\n");
  }

  private add(name: string, attributes: Attributes, content?: string): void {
    const opacity = this.globalAlpha < 1 ? this.globalAlpha : undefined;
    (this.clipped ?? this.free).push(tag(name, { ...attributes, opacity }, content));
  }

  /** As on a canvas, a piece with a number that is not finite is passed over. */
  private extend(piece: TemplateStringsArray, ...numbers: number[]): void {
    if (numbers.every(Number.isFinite)) this.path += String.raw(piece, ...numbers.map(rounded));
  }

  setLineDash(dashes: Iterable<number>): void {
    this.dashes = [...dashes];
  }

  beginPath(): void {
    this.path = "";
  }

  moveTo(x: number, y: number): void {
    this.extend`M${x} ${y}`;
  }

  lineTo(x: number, y: number): void {
    if (this.path) this.extend`L${x} ${y}`;
    else this.moveTo(x, y);
  }

  rect(...[x, y, width, height]: Rectangle): void {
    this.extend`M${x} ${y}h${width}v${height}h${-width}Z`;
  }

  arc(x: number, y: number, r: number): void {
    this.extend`M${x - r} ${y}a${r} ${r} 0 1 0 ${2 * r} 0a${r} ${r} 0 1 0 ${-2 * r} 0`;
  }

  fill(): void {
    if (this.path) this.add("path", { d: this.path, fill: this.fillStyle });
  }

  stroke(): void {
    if (!this.path) return;
    this.add("path", {
      d: this.path,
      fill: "none",
      stroke: this.strokeStyle,
      "stroke-width": this.lineWidth,
      "stroke-linejoin": this.lineJoin,
      "stroke-dasharray": this.dashes.join(" ") || undefined,
    });
  }

  /** Once, for all that follows. */
  clip(): void {
    this.add("clipPath", { id: "plot" }, tag("path", { d: this.path }));
    this.clipped = [];
  }

  fillRect(...place: Rectangle): void {
    const begun = this.path;
    this.beginPath();
    this.rect(...place);
    this.fill();
    this.path = begun;
  }

  measureText(text: string): TextMetrics {
    this.ruler.font = this.font;
    return this.ruler.measureText(text);
  }

  fillText(text: string, x: number, y: number): void {
    const size = Number.parseFloat(this.font);
    const attributes = {
      x,
      y: this.textBaseline === "middle" ? y + TO_THE_MIDDLE * size : y,
      fill: this.fillStyle,
      "font-size": size,
      "text-anchor": ANCHORS[this.textAlign],
    };
    this.add("text", attributes, escaped(text));
  }

  drawImage(image: HTMLCanvasElement, ...numbers: number[]): void {
    const whole = [0, 0, image.width, image.height];
    const part = (numbers.length > 4 ? numbers.slice(0, 4) : whole) as Rectangle;
    const [x, y, width, height] = numbers.slice(-4) as Rectangle;
    const [wide, tall] = [part[2], part[3]].map(
      (cells) => cells * Math.max(1, Math.min(CELL_PIXELS, Math.floor(LONGEST_SIDE / cells))),
    ) as [number, number];
    const copy = Object.assign(document.createElement("canvas"), { width: wide, height: tall });
    const context = copy.getContext("2d") as CanvasRenderingContext2D;
    context.imageSmoothingEnabled = false;
    context.drawImage(image, ...part, 0, 0, wide, tall);
    this.add("image", {
      ...{ x, y, width, height, preserveAspectRatio: "none" },
      "image-rendering": "optimizeSpeed",
      "xlink:href": copy.toDataURL(),
    });
  }
}
