import { unlessDenied } from "./storage";
import { Store } from "./store";

type Theme = "light" | "dark";

const KEY = "jax-monitor-theme";
export const theme = new Store<Theme>("light");

const system = () => matchMedia("(prefers-color-scheme: dark)");
const ofSystem = (): Theme => (system().matches ? "dark" : "light");

function show(chosen: Theme): void {
  document.documentElement.dataset.theme = chosen;
  theme.set(chosen);
}

export function followTheme(): void {
  const read = () => show((unlessDenied(() => localStorage.getItem(KEY)) as Theme) ?? ofSystem());
  system().addEventListener("change", read);
  read();
}

/** Switching back to the system's theme follows the system again. */
export function switchTheme(): void {
  const other = theme.value === "dark" ? "light" : "dark";
  unlessDenied(() =>
    other === ofSystem() ? localStorage.removeItem(KEY) : localStorage.setItem(KEY, other),
  );
  show(other);
}

/** While `paint` runs, `ink` gives the colours of the light theme. The page never shows them. */
export function inLightTheme<T>(paint: () => T): T {
  document.documentElement.dataset.theme = "light";
  try {
    return paint();
  } finally {
    document.documentElement.dataset.theme = theme.value;
  }
}

/** For a canvas: the value of a custom property, or any other colour as it is. */
export const ink = (colour: string) =>
  colour.startsWith("--") ? getComputedStyle(document.body).getPropertyValue(colour) : colour;

/** The same for a style. */
export const cssColour = (colour: string) => (colour.startsWith("--") ? `var(${colour})` : colour);
