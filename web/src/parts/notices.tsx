// Notices, and what the page shows while the server is away.

import type { ComponentChildren } from "preact";
import { useEffect } from "preact/hooks";
import type { Status } from "../api";
import { useQuery } from "../data/hooks";
import { Refusal, Unauthorized } from "../data/source";
import { Store, useStore } from "../store";

const POLL_MS = 2000;

export function Notice({ bad, children }: { bad?: boolean; children: ComponentChildren }) {
  return (
    <div class={bad ? "notice alarm" : "notice"} role={bad ? "alert" : "status"}>
      {children}
    </div>
  );
}

/** How many parts of the page find that the server is away. */
const outages = new Store(0);

/** It stays on the screen wherever the page is scrolled to. */
export function Disconnected() {
  // A browser does not tell a page why its websocket failed, so this asks over HTTP.
  const { error } = useQuery("rights", {}, () => POLL_MS);
  useEffect(() => {
    outages.set(outages.value + 1);
    return () => outages.set(outages.value - 1);
  }, []);
  return (
    <div class="outage">
      {error instanceof Unauthorized ? (
        <Notice bad>
          The server refused this browser's token, or you have signed out. Reload the page, and
          enter the token that the server has now.
        </Notice>
      ) : (
        <Notice>
          The server does not answer, so this page may be out of date. It reconnects by itself;
          check that <code>jax-monitor serve</code> is running.
        </Notice>
      )}
    </div>
  );
}

export function StatusBadge({ status }: { status: Status }) {
  if (useStore(outages) && status === "running") {
    return (
      <span class="status lost" title="It was running when the server last answered">
        unknown
      </span>
    );
  }
  return <span class={`status ${status}`}>{status}</span>;
}

/** Why a page's query failed, if it did. */
export function QueryError({ error }: { error?: Error }) {
  if (!error) return null;
  return error instanceof Refusal ? <Notice bad>{error.message}</Notice> : <Disconnected />;
}
