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

/** The value of a custom property, for a canvas. */
export const ink = (name: string) => getComputedStyle(document.body).getPropertyValue(name);
