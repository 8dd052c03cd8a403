import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { isAlive, request } from "./api";

const RETRY_MS = 1000;
/** An answer may well take longer, so the server is then asked whether it is there at all. */
const DOUBT_MS = 3000;

export interface Fetched<T> {
  data?: T;
  error?: Error;
  /** Whether `data` answers an earlier question. */
  stale: boolean;
}

/**
 * The JSON at `path`. It is fetched anew when `version` changes, and after as many milliseconds
 * as `again` says. A tab that is hidden asks for nothing.
 */
export function useFetched<T>(
  path: string | undefined,
  again: (data: T) => number | undefined = () => undefined,
  version?: unknown,
): Fetched<T> {
  const [found, setFound] = useState<{ data?: T; error?: Error; path?: string }>({});
  const pause = useRef(again);
  pause.current = again;

  useLayoutEffect(() => {
    if (!path) return;
    let wanted = true;
    let timer: number | undefined;
    let frame = 0;
    async function ask(path: string): Promise<void> {
      let waiting = true;
      const doubts = setInterval(async () => {
        if (!wanted || (await isAlive()) || !wanted || !waiting) return;
        setFound((old) => ({ ...old, error: new Error("The server does not answer.") }));
      }, DOUBT_MS);
      const data: T | Error = await request(path)
        .then((response) => response.json())
        .catch((error) => error);
      waiting = false;
      clearInterval(doubts);
      if (!wanted) return;
      const failed = data instanceof Error;
      setFound((old) => (failed ? { ...old, error: data } : { data, path }));
      const ms = failed ? RETRY_MS : pause.current(data);
      if (ms === undefined) return;
      timer = setTimeout(() => {
        frame = requestAnimationFrame(() => ask(path));
      }, ms);
    }
    ask(path);
    return () => {
      wanted = false;
      clearTimeout(timer);
      cancelAnimationFrame(frame);
    };
  }, [path, version]);

  return { data: found.data, error: found.error, stale: found.path !== path };
}
