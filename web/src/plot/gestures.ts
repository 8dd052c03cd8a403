// Pointing at a plot and zooming it, by mouse, finger or keyboard. Places are shares of its area.

import type { TargetedKeyboardEvent, TargetedPointerEvent } from "preact";
import { useRef, useState } from "preact/hooks";
import { rememberView } from "../address";

export type Place = [right: number, down: number];

interface Responses {
  point(place: Place | undefined): void;
  pick(place: Place): void;
  /** Without `tall`, only the horizontal ends count. */
  zoom?(from: Place, to: Place, tall: boolean): void;
  reset(): void;
  zoomsBothWays: boolean;
  /** How far an arrow key moves. */
  stride: Place;
}

const DRAG_PIXELS = 6;
const ARROWS: Record<string, Place> = {
  ArrowLeft: [-1, 0],
  ArrowRight: [1, 0],
  ArrowUp: [0, -1],
  ArrowDown: [0, 1],
};
const ZOOM_KEYS: Record<string, number> = { "+": 0.5, "=": 0.5, "-": 2 };

const inside = (share: number) => Math.min(Math.max(share, 0), 1 - 1e-9);

type Pointer = TargetedPointerEvent<HTMLElement>;

function placeOf({ clientX, clientY, currentTarget }: Pointer): Place {
  const { left, top, width, height } = currentTarget.getBoundingClientRect();
  return [inside((clientX - left) / width), inside((clientY - top) / height)];
}

export function useGestures(responses: Responses) {
  const pressed = useRef<Place>(undefined);
  const keyed = useRef<Place>([0.5, 0.5]);
  /** Ways back to the view as it was before each of the last two presses. */
  const undos = useRef<(() => void)[]>([]);
  const [selection, setSelection] = useState<[Place, Place]>();

  /** The corners of the drag so far, if it is one, and whether it has a height. */
  function dragged(event: Pointer): [Place, Place, boolean] | undefined {
    if (!pressed.current || !responses.zoom) return undefined;
    const [[x0, y0], [x1, y1]] = [pressed.current, placeOf(event)];
    const { clientWidth, clientHeight } = event.currentTarget;
    const wide = Math.abs(x1 - x0) * clientWidth > DRAG_PIXELS;
    const tall = responses.zoomsBothWays && Math.abs(y1 - y0) * clientHeight > 2 * DRAG_PIXELS;
    if (!wide && !tall) return undefined;
    return [
      [wide ? Math.min(x0, x1) : 0, tall ? Math.min(y0, y1) : 0],
      [wide ? Math.max(x0, x1) : 1, tall ? Math.max(y0, y1) : 1],
      tall,
    ];
  }

  function release(): void {
    pressed.current = undefined;
    setSelection(undefined);
  }

  const handlers = {
    onPointerDown(event: Pointer) {
      if (event.button) return;
      event.currentTarget.setPointerCapture(event.pointerId);
      undos.current = [...undos.current.slice(-1), rememberView()];
      pressed.current = placeOf(event);
      responses.point(pressed.current);
    },
    onPointerMove(event: Pointer) {
      const drag = dragged(event);
      setSelection(drag && [drag[0], drag[1]]);
      responses.point(placeOf(event));
    },
    onPointerUp(event: Pointer) {
      const drag = dragged(event);
      if (drag) responses.zoom?.(...drag);
      else if (pressed.current) responses.pick(placeOf(event));
      release();
    },
    onPointerCancel: release,
    onPointerLeave({ pointerType }: Pointer) {
      if (pointerType === "mouse") responses.point(undefined); // a finger has to lift to read
    },
    onDblClick() {
      undos.current[0]?.(); // its two clicks were not meant to pick anything
      responses.reset();
    },
    onBlur: () => responses.point(undefined),
    onKeyDown(event: TargetedKeyboardEvent<HTMLElement>) {
      if (event.ctrlKey || event.metaKey || event.altKey) return;
      const [x, y] = keyed.current;
      const [arrow, factor] = [ARROWS[event.key], ZOOM_KEYS[event.key]];
      if (arrow) {
        const [across, down] = responses.stride.map(
          (each) => each * (event.shiftKey ? 10 : 1),
        ) as Place;
        keyed.current = [inside(x + arrow[0] * across), inside(y + arrow[1] * down)];
        responses.point(keyed.current);
      } else if (factor) {
        const corner = (end: number): Place => [x + (end - x) * factor, y + (end - y) * factor];
        responses.zoom?.(corner(0), corner(1), responses.zoomsBothWays);
      } else if (event.key === "0") responses.reset();
      else if (event.key === "Enter") responses.pick(keyed.current);
      else return;
      event.preventDefault();
    },
  };
  return { handlers, selection };
}
