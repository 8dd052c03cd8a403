import { Store } from "./store";

type Theme = "light" | "dark";

const KEY = "jax-monitor-theme";
export const theme = new Store<Theme>("light");

const system = () => matchMedia("(prefers-color-scheme: dark)");
const ofSystem = (): Theme => (system().matches ? "dark" : "light");

/** A frame in a notebook may be denied storage. */
function stored<T>(use: (storage: Storage) => T): T | undefined {
  try {
    return use(localStorage);
  } catch {
    return undefined;
  }
}

function show(chosen: Theme): void {
  document.documentElement.dataset.theme = chosen;
  theme.set(chosen);
}

export function followTheme(): void {
  const read = () => show((stored((storage) => storage.getItem(KEY)) as Theme) ?? ofSystem());
  system().addEventListener("change", read);
  read();
}

/** Switching back to the system's theme follows the system again. */
export function switchTheme(): void {
  const other = theme.value === "dark" ? "light" : "dark";
  stored((storage) =>
    other === ofSystem() ? storage.removeItem(KEY) : storage.setItem(KEY, other),
  );
  show(other);
}

/** For a canvas: the value of a custom property, or any other colour as it is. */
export const ink = (colour: string) =>
  colour.startsWith("--") ? getComputedStyle(document.body).getPropertyValue(colour) : colour;

/** The same for a style. */
export const cssColour = (colour: string) => (colour.startsWith("--") ? `var(${colour})` : colour);
