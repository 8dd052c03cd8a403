// The view lives in the address's fragment, which survives a login and never reaches a log.

import type { Range } from "./api";
import { seekEvidence, stopSeeking } from "./evidence";
import { leaveForNextPage, takeFromLastPage } from "./storage";
import { Store, useStore } from "./store";
import { throttled } from "./throttled";

export type Changes = Record<string, string | number | (string | number)[] | null | undefined>;

/** Anyone can edit an address, so what does not parse counts as not given. */
export class Address {
  private fields: URLSearchParams;

  constructor(fragment = "") {
    this.fields = new URLSearchParams(fragment.replace(/^#/, ""));
  }

  text(name: string): string | undefined {
    return this.fields.get(name) ?? undefined;
  }

  list(name: string): string[] {
    return this.fields.getAll(name);
  }

  numbers(name: string): number[] | undefined {
    const found = this.text(name)?.split(",").map(Number.parseFloat);
    return found?.every((n) => Math.abs(n) <= Number.MAX_SAFE_INTEGER) ? found : undefined;
  }

  whole(name: string): number | undefined {
    const [found] = this.numbers(name) ?? [];
    return Number.isInteger(found) ? found : undefined;
  }

  /** Whole numbers from 0. */
  indices(name: string): number[] | undefined {
    const found = this.numbers(name);
    return found?.every((n) => Number.isInteger(n) && n >= 0) ? found : undefined;
  }

  range(name: string): Range | undefined {
    const [low, high] = this.numbers(name) ?? [];
    return low !== undefined && high !== undefined && low < high ? [low, high] : undefined;
  }

  /** An array of numbers is one field, and an array of texts a repeated one. */
  with(changes: Changes): Address {
    const changed = new Address(this.fields.toString());
    for (const [name, value] of Object.entries(changes)) {
      changed.fields.delete(name);
      const repeated = Array.isArray(value) && typeof value[0] !== "number";
      for (const item of repeated ? value : [value]) {
        if (item != null && item !== "") changed.fields.append(name, String(item));
      }
    }
    return changed;
  }

  get fragment(): string {
    const text = this.fields.toString().replace(/%(2C|2F|3A|40)/g, decodeURIComponent);
    return text && `#${text}`;
  }
}

const current = new Store(new Address());
const here = (address: Address) => location.pathname + address.fragment;
// Browsers refuse a page that rewrites its address many times a second.
const record = throttled(recordNow, 350);

function recordNow(): void {
  if (location.hash !== current.value.fragment) history.replaceState(null, "", here(current.value));
}

function show(address: Address): void {
  current.set(address);
  if (address.text("mark")) seekEvidence();
  else stopSeeking();
}

/**
 * Chromium settles on the address to reload before the page hears of it, which is too late for an
 * adjustment that still waits. So each page leaves its view for a reload to take up.
 */
function keepViewOverReload(): void {
  if (self !== top) return; // the frames of a notebook share one storage
  const key = `jax-monitor view ${location.pathname}`;
  const fragment = takeFromLastPage<string>(key);
  const [arrival] = performance.getEntriesByType("navigation") as PerformanceNavigationTiming[];
  if (fragment !== undefined && arrival?.type === "reload") {
    history.replaceState(null, "", location.pathname + fragment);
  }
  addEventListener("pagehide", () => leaveForNextPage(key, current.value.fragment));
}

export function followAddress(): void {
  keepViewOverReload();
  const read = () => show(new Address(location.hash));
  addEventListener("popstate", read);
  // The latest adjustment may still be waiting when a link takes the page away.
  addEventListener("beforeunload", recordNow);
  addEventListener(
    "click",
    ({ target }) => (target as Element).closest?.("a") && recordNow(),
    true,
  );
  read();
}

export const useAddress = () => useStore(current);

/** For adjustments, which the Back button should not step through. */
export function adjust(changes: Changes): void {
  current.set(current.value.with(changes));
  record();
}

export function toggle(name: string, item: string): void {
  const items = current.value.list(name);
  adjust({ [name]: items.includes(item) ? items.filter((i) => i !== item) : [...items, item] });
}

/** One component's setting among many of its name, and a setter. It is kept as `name=key@text`. */
export function useKeyedField(name: string, key: string) {
  const own = (item: string) => item.startsWith(`${key}@`);
  const text = useAddress()
    .list(name)
    .find(own)
    ?.slice(key.length + 1);
  function keep(value: string | number | number[] | undefined): void {
    const others = current.value.list(name).filter((item) => !own(item));
    adjust({ [name]: value === undefined ? others : [...others, `${key}@${value}`] });
  }
  return [text, keep] as const;
}

/** The same, as an Address whose one field is `value`, so that its parsers can read the text. */
export function useKeyedAddress(name: string, key: string) {
  const [value, keep] = useKeyedField(name, key);
  return [new Address().with({ value }), keep] as const;
}

/** Returns the function that undoes all adjustments from now on. */
export function rememberView(): () => void {
  const address = current.value;
  return () => {
    current.set(address);
    record();
  };
}

/** A new view begins at the element with the id "view", which may be far off the screen. */
function reveal(): void {
  const start = document.getElementById("view");
  const top = start?.getBoundingClientRect().top ?? 0;
  if (top < 0 || top > innerHeight / 2) requestAnimationFrame(() => start?.scrollIntoView());
}

/** The attributes of a link to another view of this page. */
export function linkTo(address: Address) {
  return {
    href: here(address),
    onClick(event: MouseEvent): void {
      if (event.ctrlKey || event.metaKey || event.shiftKey) return;
      event.preventDefault();
      recordNow();
      history.pushState(null, "", here(address));
      show(address);
      reveal();
    },
  };
}
