// Hooks that keep a component in step with its data.

import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import type { Head, Rights, Subject } from "../api";
import { throttled } from "../throttled";
import { Cells, type Picture } from "./cells";
import { Feed, isAlive, request } from "./server";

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

/** Whether this browser's token may change runs. */
export const useMayWrite = () => useFetched<Rights>("api/access").data?.write ?? false;

/** The browser often shares its cores with the loop, and nobody reads faster. */
const REDRAW_MS = 150;

export function useFeeds(ids: string[]): Feed[] {
  const [, setTurn] = useState(0);
  const feeds = useMemo(() => {
    const redraw = () => throttled(() => setTurn((turn) => turn + 1), REDRAW_MS);
    return ids.map((id) => new Feed(id, redraw()));
  }, [JSON.stringify(ids)]);

  useLayoutEffect(() => {
    for (const feed of feeds) feed.connect();
    return () => {
      for (const feed of feeds) feed.close();
    };
  }, [feeds]);
  return feeds;
}

/** A subject, and the feed of the run that has it. */
export interface Topic<S extends Subject = Subject> {
  feed: Feed;
  subject: S;
}

export interface Followed<H extends Head> {
  /** One for each topic. They show the earlier subjects until the new ones arrive. */
  pictures: (Picture<H> | undefined)[];
  problem?: string;
  busy: boolean;
}

const NO_PICTURES: never[] = [];

export function usePictures<H extends Head>(topics: (Topic | undefined)[]): Followed<H> {
  const key = JSON.stringify(topics.map((topic) => topic && [topic.feed.runId, topic.subject]));
  const [found, setFound] = useState<Followed<H> & { key?: string }>({ pictures: [], busy: true });

  useLayoutEffect(() => {
    const copies = topics.map(() => ({ cells: new Cells(), head: undefined as H | undefined }));
    function show(): void {
      const pictures = copies.map(({ head, cells }) => head && { head, cells: cells.all() });
      const busy = copies.some(({ head }, i) => topics[i] && (!head || head.loading));
      setFound((old) => ({
        pictures: pictures.map((p, i) => (busy && !p?.cells.length ? old.pictures[i] : p)),
        busy,
        key,
      }));
    }
    const redraw = throttled(show, REDRAW_MS);
    const stops = copies.map((copy, i) => {
      const topic = topics[i];
      return topic?.feed.watch({
        subject: topic.subject,
        onFailure: (problem) => setFound({ pictures: [], problem, busy: false, key }),
        onUpdate(update) {
          copy.cells.apply(update);
          const arrived = (copy.head?.loading ?? true) && !update.head.loading;
          copy.head = update.head as H;
          (arrived ? show : redraw)();
        },
      });
    });
    return () => {
      redraw.cancel();
      for (const stop of stops) stop?.();
    };
  }, [key, ...topics.map((topic) => topic?.feed)]);

  if (!topics.some(Boolean)) return { pictures: NO_PICTURES, busy: false };
  return found.key === key ? found : { pictures: found.pictures, busy: true };
}
