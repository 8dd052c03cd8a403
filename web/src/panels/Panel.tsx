// The frame around a chart, its legend, and what stands in for an empty one.

import type { ComponentChildren } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { adjust, toggle, useAddress } from "../address";
import { EVIDENCE } from "../evidence";
import { type Downloadable, OfferChart } from "../plot/Plot";
import { cssColour } from "../theme";
import { Download } from "./Download";

interface PanelProps {
  name: string;
  /** In place of the name. */
  heading?: ComponentChildren;
  tools?: ComponentChildren;
  size?: "wide" | "large";
  /** Whether it is the evidence of a finding. */
  marked?: boolean;
  children: ComponentChildren;
}

const NEARBY = 300;

/** Its content exists, and so is subscribed to, only while it is on screen or nearly so. */
export function Panel({ name, heading, tools, size, marked, children }: PanelProps) {
  const element = useRef<HTMLElement>(null);
  const [visible, setVisible] = useState(false);
  const [chart, setChart] = useState<{ current: Downloadable }>();

  useLayoutEffect(() => {
    const figure = element.current as HTMLElement;
    const observer = new IntersectionObserver(
      (entries) => setVisible(entries.at(-1)?.isIntersecting ?? false),
      { rootMargin: `${NEARBY}px` },
    );
    observer.observe(figure);
    return () => observer.disconnect();
  }, []);

  return (
    <figure
      class={["panel", size, marked && EVIDENCE].filter(Boolean).join(" ")}
      ref={element}
      aria-label={name}
    >
      <figcaption>
        {heading ?? <bdi class="title">{name}</bdi>}
        <span class="tools">
          {tools}
          {chart && <Download name={name} chart={() => chart.current} />}
        </span>
      </figcaption>
      <OfferChart.Provider value={setChart}>{visible && children}</OfferChart.Provider>
    </figure>
  );
}

/** Whether the address lists `item` under `name`, and a button that switches it. */
export function useSwitch(name: string, item: string, title: string, text = name) {
  const on = useAddress().list(name).includes(item);
  const button = (
    <button
      type="button"
      class="switch"
      title={title}
      aria-pressed={on}
      onClick={() => toggle(name, item)}
    >
      {text}
    </button>
  );
  return [on, button] as const;
}

export const EMPTY_ZOOM = "No rows in this zoom. Double-click to reset it.";

interface BlankProps {
  problem?: string;
  busy: boolean;
  zoomed?: boolean;
}

/** In place of a chart that has nothing to draw. */
export function Blank({ problem, busy, zoomed }: BlankProps) {
  if (problem) return <p class="blank bad">{problem}</p>;
  if (busy) return <p class="blank">Loading…</p>;
  if (!zoomed) return <p class="blank">No rows here. Try another chain.</p>;
  return (
    <p class="blank" onDblClick={() => adjust({ zoom: null })}>
      {EMPTY_ZOOM}
    </p>
  );
}

interface Item {
  key: string;
  name: string;
  colour: string;
  value: string;
  /** Where the value is from, if not from where the chart's note says. */
  aside?: string;
}

interface LegendProps {
  items: Item[];
  /** Whether the values are those under the cursor. */
  pointed: boolean;
  alone?: string;
  onAlone(key?: string): void;
  /** The note under it. */
  children: ComponentChildren;
}

/** Nothing in it is ever cut short. Long readings make it grow upwards, so the chart keeps still. */
export function Legend({ items, pointed, alone, onAlone, children }: LegendProps) {
  const room = useRef<HTMLDivElement>(null);
  const height = useRef(0);
  useLayoutEffect(() => {
    const element = room.current as HTMLDivElement;
    const observer = new ResizeObserver(() => {
      height.current = element.clientHeight;
    });
    observer.observe(element);
    return () => observer.disconnect();
  }, []);
  const held = pointed && height.current > 0;
  return (
    <div ref={room} class="legend-room" style={{ height: held ? `${height.current}px` : "" }}>
      <div class={held ? "pointed" : undefined}>
        <div class="legend">
          {items.map(({ key, name, colour, value, aside }) => (
            <button
              type="button"
              key={key}
              title={`Show only ${/^-?\d+$/.test(name) ? `chain ${name}` : name}`}
              aria-pressed={key === alone}
              onClick={() => onAlone(key === alone ? undefined : key)}
            >
              <i style={{ background: cssColour(colour) }} />
              {items.length > 1 && <bdi class="quiet">{name}: </bdi>}
              <span class="value">{value}</span>
              {aside && <span class="quiet elsewhere"> {aside}</span>}
            </button>
          ))}
        </div>
        <p class="note">{children}</p>
      </div>
    </div>
  );
}
