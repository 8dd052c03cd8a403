// A panel's menu for saving its chart.

import { useState } from "preact/hooks";
import { csvOf } from "../plot/csv";
import { type Caption, pngOf, svgOf } from "../plot/figure";
import type { Downloadable } from "../plot/Plot";

const NAME_CHARS = 120;

function save(file: Blob, name: string): void {
  const href = URL.createObjectURL(file);
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Whatever legend the panel shows, so that a new kind of chart need not describe its own again. */
function keyOf(panel: Element): Caption["key"] {
  const all = [...panel.querySelectorAll(".legend > *")];
  const chosen = all.filter((item) => item.ariaPressed === "true");
  return (chosen.length ? chosen : all).flatMap((item) => {
    const name = item.querySelector("i + .quiet")?.textContent?.replace(/: $/, "");
    const colour = item.querySelector("i")?.style.background.replace(/^var\((.*)\)$/, "$1");
    return name && colour ? [[/^-?\d+$/.test(name) ? `chain ${name}` : name, colour]] : [];
  });
}

const FORMATS = {
  PNG: (chart: Downloadable, caption: Caption) => pngOf(svgOf(chart, caption)),
  SVG: async (chart: Downloadable, caption: Caption) =>
    new Blob([svgOf(chart, caption)], { type: "image/svg+xml" }),
  CSV: async (chart: Downloadable) => csvOf(await chart.sheet()),
};

type Format = keyof typeof FORMATS;

export function Download({ name, chart }: { name: string; chart(): Downloadable }) {
  const [state, setState] = useState<"open" | "busy" | Error>();

  async function choose(format: Format, button: Element): Promise<void> {
    const caption = { title: name, key: keyOf(button.closest(".panel") as Element) };
    const stem = name.replace(/[^\p{L}\p{N}_-]+/gu, "-").replace(/^-|-$/g, "") || "chart";
    button.closest(".download")?.querySelector("button")?.focus();
    setState("busy");
    try {
      const file = await FORMATS[format](chart(), caption);
      save(file, `${stem.slice(0, NAME_CHARS)}.${format.toLowerCase()}`);
      setState(undefined);
    } catch (error) {
      setState(error as Error);
    }
  }

  return (
    <span class="download">
      <button
        type="button"
        class="switch"
        aria-label="Download"
        title="Download this chart as PNG, SVG or CSV"
        aria-expanded={state === "open"}
        onClick={() => state === "busy" || setState(state ? undefined : "open")}
      >
        {state === "busy" ? "…" : "↓"}
      </button>
      {state === "open" && (
        <span class="formats">
          {(Object.keys(FORMATS) as Format[]).map((format) => (
            <button type="button" key={format} onClick={(e) => choose(format, e.currentTarget)}>
              {format}
            </button>
          ))}
        </span>
      )}
      {state instanceof Error && (
        <span class="formats bad" role="alert">
          Not saved. {state.message}
        </span>
      )}
    </span>
  );
}
