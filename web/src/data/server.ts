// The server's routes, and a run's websocket.

import type { FeedMessage, SeriesLayout, Subject, Subscription } from "../api";
import { decode, type Update } from "./cells";

type Fields = Record<string, string | number | null | undefined>;

export function withQuery(path: string, fields: Fields): string {
  const given = Object.entries(fields).filter(([, value]) => value != null);
  const query = new URLSearchParams(given.map(([name, value]) => [name, String(value)]));
  return given.length ? `${path}?${query}` : path;
}

export const runPage = (id: string) => `runs/${encodeURIComponent(id)}`;
export const runRoute = (id: string, rest = "") => `api/${runPage(id)}${rest}`;

/** The server answered, and said why not. */
export class Refusal extends Error {}

/** The server answered, but does not know this browser's token. */
export class Unauthorized extends Error {}

const TIMEOUT_MS = 60_000;

const SIGN_OF_LIFE_MS = 5000;

/** Whether the server still answers a question that costs it nothing. */
export const isAlive = () =>
  fetch("api/alive", { signal: AbortSignal.timeout(SIGN_OF_LIFE_MS) }).then(
    () => true,
    () => false,
  );

export async function request(path: string, method = "GET", body?: unknown): Promise<Response> {
  const response = await fetch(path, {
    method,
    signal: AbortSignal.timeout(TIMEOUT_MS),
    ...(body
      ? { body: JSON.stringify(body), headers: { "Content-Type": "application/json" } }
      : {}),
  });
  if (response.ok) return response;
  if (response.status === 401) throw new Unauthorized("The token was refused. Reload the page.");
  const { detail } = await response.json().catch(() => ({}));
  if (!detail) throw new Error(`The server answered ${response.status}. Reload the page.`);
  throw new Refusal(typeof detail === "string" ? detail : `${detail[0]?.msg}.`);
}

/** The latest of each part that the server has sent. */
export interface FeedView extends Partial<Omit<FeedMessage, "failure">> {
  connection: "connecting" | "open" | "broken";
  layouts: SeriesLayout[];
}

export interface Watcher {
  subject: Subject;
  onUpdate(update: Update): void;
  onFailure(problem: string): void;
}

const RETRY_MS = 1000;
/** The server speaks at least every four seconds. After this, the page says that it is away. */
const SILENCE_MS = 8000;
/** A server that is only slow keeps its socket for this much longer. */
const PATIENCE_MS = 22_000;

/** A run's websocket. After a break every panel starts again from its history. */
export class Feed {
  view: FeedView = { connection: "connecting", layouts: [] };
  private socket?: WebSocket;
  private watchers = new Map<number, Watcher>();
  private nextPanel = 0;
  private timer?: number;
  private subscribing = false;

  constructor(
    readonly runId: string,
    private onChange: () => void,
  ) {}

  connect(): void {
    const url = new URL(runRoute(this.runId, "/live"), document.baseURI);
    url.protocol = url.protocol.replace("http", "ws");
    const socket = new WebSocket(url);
    this.socket = socket;
    socket.binaryType = "arraybuffer";
    let layouts: SeriesLayout[] = [];
    socket.onopen = () => this.subscribe();
    socket.onclose = () => this.retry();
    socket.onmessage = ({ data }) => {
      this.expectMessage();
      if (data instanceof ArrayBuffer) {
        const update = decode(data);
        this.watchers.get(update.head.panel)?.onUpdate(update);
        return;
      }
      const { failure, ...message }: Partial<FeedMessage> = JSON.parse(data);
      if (failure) this.watchers.get(failure.panel)?.onFailure(failure.problem);
      if (message.layouts?.length) {
        // A series that has widened is sent again, and keeps its place.
        const all = [...layouts, ...message.layouts];
        layouts = [...new Map(all.map((layout) => [layout.folder, layout])).values()];
      }
      this.change({ absence: undefined, ...message, layouts, connection: "open" });
    };
    this.expectMessage();
  }

  close(): void {
    clearTimeout(this.timer);
    if (!this.socket) return;
    this.socket.onclose = null;
    this.socket.onmessage = null;
    this.socket.close();
  }

  /** Returns the function that ends the subscription. */
  watch(watcher: Watcher): () => void {
    const id = this.nextPanel++;
    this.watchers.set(id, watcher);
    this.subscribe();
    return () => {
      this.watchers.delete(id);
      this.subscribe();
    };
  }

  private subscribe(): void {
    if (this.subscribing) return;
    this.subscribing = true;
    // Once for all the panels that change in one render.
    queueMicrotask(() => {
      this.subscribing = false;
      if (this.socket?.readyState !== WebSocket.OPEN) return;
      const panels = [...this.watchers].map(([id, { subject }]) => ({ id, subject }));
      this.socket.send(JSON.stringify({ panels } satisfies Subscription));
    });
  }

  private expectMessage(): void {
    clearTimeout(this.timer);
    this.timer = setTimeout(() => {
      this.breakOff();
      this.timer = setTimeout(() => this.retry(), PATIENCE_MS);
    }, SILENCE_MS);
  }

  private breakOff(): void {
    if (!this.view.absence) this.change({ connection: "broken" });
  }

  private retry(): void {
    this.close();
    this.breakOff();
    this.timer = setTimeout(() => this.connect(), RETRY_MS);
  }

  private change(part: Partial<FeedView>): void {
    this.view = { ...this.view, ...part };
    this.onChange();
  }
}
