// The Source that a server is: HTTP for queries and edits, and a websocket for each run.

import type { FeedMessage, SeriesLayout, Subscription } from "../api";
import type { Update } from "./cells";
import {
  type Feed,
  type FeedView,
  type QueryName,
  Refusal,
  type Source,
  type Subscriber,
  Unauthorized,
} from "./source";

const TIMEOUT_MS = 60_000;
const ALIVE_TIMEOUT_MS = 5000;

const ROUTES: Record<QueryName, string> = {
  rights: "api/access",
  openapi: "openapi.json",
  bin: "api/bin",
  search: "api/search",
  comparison: "api/comparison",
  curves: "api/comparison/curves",
  fits: "api/comparison/fits",
  detail: "api/runs/{run}",
  layers: "api/runs/{run}/layers",
  media: "api/runs/{run}/media",
  health: "api/runs/{run}/health",
  estimates: "api/runs/{run}/draws/table",
  plots: "api/runs/{run}/draws/plots",
};

export const server: Source = {
  follow: (run, onChange) => new SocketFeed(run, onChange),
  query: async (name, params) => (await request(urlOf(ROUTES[name], params))).json(),
  isAlive: () =>
    fetch("api/alive", { signal: AbortSignal.timeout(ALIVE_TIMEOUT_MS) }).then(
      () => true,
      () => false,
    ),
  leafFile: (params) => urlOf("api/runs/{run}/leaf.npy", params),
  lineRows: async (params) => (await request(urlOf("api/runs/{run}/line.csv", params))).blob(),
  reportFile: (run) => urlOf("api/runs/{run}/report.html", { run }),
  edits: {
    change: (run, body) => request(urlOf("api/runs/{run}", { run }), "PATCH", body),
    describe: (run, body) => request(urlOf("api/runs/{run}/describe", { run }), "POST", body),
    mute: (run, body) => request(urlOf("api/runs/{run}/mute", { run }), "POST", body),
    stop: (run) => request(urlOf("api/runs/{run}/stop", { run }), "POST"),
    moveToBin: (run) => request(urlOf("api/runs/{run}/bin", { run }), "POST"),
    restore: (run) => request(urlOf("api/bin/{run}/restore", { run }), "POST"),
    purge: (run) => request(urlOf("api/bin/{run}", { run }), "DELETE"),
  },
};

/** `run` goes into the path. Of the rest, a list is a repeated field, and a blank is left out. */
function urlOf(route: string, { run = "", ...fields }: object & { run?: string }): string {
  const query = new URLSearchParams();
  for (const [name, value] of Object.entries(fields)) {
    for (const item of [value].flat()) {
      if (item != null && item !== "") query.append(name, String(item));
    }
  }
  const path = route.replace("{run}", encodeURIComponent(run));
  return String(query) ? `${path}?${query}` : path;
}

async function request(path: string, method = "GET", body?: unknown): Promise<Response> {
  const response = await fetch(path, {
    method,
    signal: AbortSignal.timeout(TIMEOUT_MS),
    ...(body
      ? { body: JSON.stringify(body), headers: { "Content-Type": "application/json" } }
      : {}),
  }).catch(() => {
    throw new Error("The server does not answer. Check that jax-monitor serve is running.");
  });
  if (response.ok) return response;
  if (response.status === 401) throw new Unauthorized("The token was refused. Reload the page.");
  const { detail } = await response.json().catch(() => ({}));
  if (!detail) throw new Error(`The server answered ${response.status}. Reload the page.`);
  throw new Refusal(typeof detail === "string" ? detail : `${detail[0]?.msg}.`);
}

function decode(message: ArrayBuffer): Update {
  const length = new DataView(message).getUint32(0, true);
  const head = JSON.parse(new TextDecoder().decode(new Uint8Array(message, 4, length)));
  return { head, cells: new Float64Array(message, 4 + length) };
}

const RETRY_MS = 1000;
/** The server speaks at least every four seconds. After this, the page says that it is away. */
const SILENCE_MS = 8000;
/** A server that is only slow keeps its socket for this much longer. */
const PATIENCE_MS = 22_000;

/** A run's websocket. After a break every panel starts again from its history. */
class SocketFeed implements Feed {
  view: FeedView = { connection: "connecting", layouts: [] };
  private socket?: WebSocket;
  private subscribers = new Map<number, Subscriber>();
  private nextPanel = 0;
  private timer?: number;
  private subscribing = false;

  constructor(
    readonly runId: string,
    private onChange: () => void,
  ) {
    this.connect();
  }

  private connect(): void {
    const url = new URL(urlOf("api/runs/{run}/live", { run: this.runId }), document.baseURI);
    url.protocol = url.protocol.replace("http", "ws");
    const socket = new WebSocket(url);
    this.socket = socket;
    socket.binaryType = "arraybuffer";
    let layouts: SeriesLayout[] = [];
    socket.onopen = () => this.sendSubscription();
    socket.onclose = () => this.retry();
    socket.onmessage = ({ data }) => {
      this.restartSilenceTimer();
      if (data instanceof ArrayBuffer) {
        const update = decode(data);
        this.subscribers.get(update.head.panel)?.onUpdate(update);
        return;
      }
      const { failure, ...message }: Partial<FeedMessage> = JSON.parse(data);
      if (failure) this.subscribers.get(failure.panel)?.onFailure(failure.problem);
      if (message.layouts?.length) {
        // A series that has widened is sent again, and keeps its place.
        const all = [...layouts, ...message.layouts];
        layouts = [...new Map(all.map((layout) => [layout.folder, layout])).values()];
      }
      this.change({ absence: undefined, ...message, layouts, connection: "open" });
    };
    this.restartSilenceTimer();
  }

  close(): void {
    clearTimeout(this.timer);
    if (!this.socket) return;
    this.socket.onclose = null;
    this.socket.onmessage = null;
    this.socket.close();
  }

  subscribe(subscriber: Subscriber): () => void {
    const id = this.nextPanel++;
    this.subscribers.set(id, subscriber);
    this.sendSubscription();
    return () => {
      this.subscribers.delete(id);
      this.sendSubscription();
    };
  }

  private sendSubscription(): void {
    if (this.subscribing) return;
    this.subscribing = true;
    // Once for all the panels that change in one render.
    queueMicrotask(() => {
      this.subscribing = false;
      if (this.socket?.readyState !== WebSocket.OPEN) return;
      const panels = [...this.subscribers].map(([id, { subject }]) => ({ id, subject }));
      this.socket.send(JSON.stringify({ panels } satisfies Subscription));
    });
  }

  private restartSilenceTimer(): void {
    clearTimeout(this.timer);
    this.timer = setTimeout(() => {
      this.markBroken();
      this.timer = setTimeout(() => this.retry(), PATIENCE_MS);
    }, SILENCE_MS);
  }

  private markBroken(): void {
    if (!this.view.absence) this.change({ connection: "broken" });
  }

  private retry(): void {
    this.close();
    this.markBroken();
    this.timer = setTimeout(() => this.connect(), RETRY_MS);
  }

  private change(part: Partial<FeedView>): void {
    this.view = { ...this.view, ...part };
    this.onChange();
  }
}
