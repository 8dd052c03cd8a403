// Hooks that keep a component in step with runs and with pictures of their leaves.

import { useLayoutEffect, useMemo, useState } from "preact/hooks";
import type { Head, Subject } from "../api";
import { throttled } from "../throttled";
import { Cells, type Picture } from "./cells";
import { Feed } from "./feed";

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
