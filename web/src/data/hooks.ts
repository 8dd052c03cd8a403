// Hooks that keep a component in step with its data.

import { useContext, useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import type { Head, Subject } from "../api";
import { throttled } from "../throttled";
import { Cells, type Picture } from "./cells";
import {
  type Answer,
  type Edits,
  type Feed,
  LeftOut,
  type Params,
  type QueryName,
  type Source,
  SourceContext,
} from "./source";

export const useSource = () => useContext(SourceContext) as Source;

/** The source's edits, if this browser's token may make them. */
export function useEdits(): Edits | undefined {
  const { edits } = useSource();
  return useQuery("rights", {}).data?.write ? edits : undefined;
}

const RETRY_MS = 1000;
/** An answer may well take longer, so the source is then asked whether it is there at all. */
const SLOW_MS = 3000;

export interface QueryResult<T> {
  data?: T;
  error?: Error;
  /** Whether `data` answers an earlier query. */
  stale: boolean;
}

/**
 * The answer to a query; without `params`, nothing is asked. It is asked anew when `version`
 * changes, and after as many milliseconds as `again` says. A tab that is hidden asks for nothing.
 */
export function useQuery<Name extends QueryName>(
  name: Name,
  params: Params<Name> | undefined,
  again: (data: Answer<Name>) => number | undefined = () => undefined,
  version?: unknown,
): QueryResult<Answer<Name>> {
  const source = useSource();
  const key = params && JSON.stringify([name, params]);
  const [found, setFound] = useState<{ data?: Answer<Name>; error?: Error; key?: string }>({});
  const pause = useRef(again);
  pause.current = again;

  useLayoutEffect(() => {
    if (!params) return;
    let wanted = true;
    let timer: number | undefined;
    let frame = 0;
    async function ask(params: Params<Name>): Promise<void> {
      let waiting = true;
      const aliveCheck = setInterval(async () => {
        if (!wanted || (await source.isAlive()) || !wanted || !waiting) return;
        setFound((old) => ({ ...old, error: new Error("The server does not answer.") }));
      }, SLOW_MS);
      const data = await source.query(name, params).catch((error: Error) => error);
      waiting = false;
      clearInterval(aliveCheck);
      if (!wanted) return;
      if (data instanceof LeftOut) return setFound({ error: data, key });
      const failed = data instanceof Error;
      setFound((old) => (failed ? { ...old, error: data } : { data, key }));
      const ms = failed ? RETRY_MS : pause.current(data);
      if (ms === undefined) return;
      timer = setTimeout(() => {
        frame = requestAnimationFrame(() => ask(params));
      }, ms);
    }
    ask(params);
    return () => {
      wanted = false;
      clearTimeout(timer);
      cancelAnimationFrame(frame);
    };
  }, [key, version]);

  return { data: found.data, error: found.error, stale: found.key !== key };
}

/** The browser often shares its cores with the loop, and nobody reads faster. */
const REDRAW_MS = 150;

export function useFeeds(ids: string[]): Feed[] {
  const source = useSource();
  const [, setTurn] = useState(0);
  const feeds = useMemo(() => {
    const redraw = () => throttled(() => setTurn((turn) => turn + 1), REDRAW_MS);
    return ids.map((id) => source.follow(id, redraw()));
  }, [JSON.stringify(ids)]);

  useLayoutEffect(() => {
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

interface Pictures<H extends Head> {
  /** One for each topic. They show the earlier subjects until the new ones arrive. */
  pictures: (Picture<H> | undefined)[];
  problem?: string;
  busy: boolean;
}

const NO_PICTURES: never[] = [];

export function usePictures<H extends Head>(topics: (Topic | undefined)[]): Pictures<H> {
  const key = JSON.stringify(topics.map((topic) => topic && [topic.feed.runId, topic.subject]));
  const [found, setFound] = useState<Pictures<H> & { key?: string }>({ pictures: [], busy: true });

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
      return topic?.feed.subscribe({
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
