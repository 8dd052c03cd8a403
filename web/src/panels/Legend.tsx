import type { ComponentChildren } from "preact";
import { useLayoutEffect, useRef } from "preact/hooks";
import { cssColour } from "../theme";

export interface Item {
  key: string;
  name: string;
  colour: string;
  value: string;
  /** Where the value is from, if not from where the chart's note says. */
  aside?: string;
}

interface Props {
  items: Item[];
  /** Whether the values are those under the cursor. */
  pointed: boolean;
  alone?: string;
  onAlone(key?: string): void;
  /** The note under it. */
  children: ComponentChildren;
}

/** Nothing in it is ever cut short. Long readings make it grow upwards, so the chart keeps still. */
export function Legend({ items, pointed, alone, onAlone, children }: Props) {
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
