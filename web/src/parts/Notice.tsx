import type { ComponentChildren } from "preact";
import { type Status, Unauthorized } from "../api";
import { useFetched } from "../fetched";

const ASK_AGAIN_MS = 2000;

export function Notice({ bad, children }: { bad?: boolean; children: ComponentChildren }) {
  return (
    <div class={bad ? "notice alarm" : "notice"} role={bad ? "alert" : "status"}>
      {children}
    </div>
  );
}

export function Disconnected() {
  // A browser does not tell a page why its websocket failed, so this asks over HTTP.
  const { error } = useFetched("api/access", () => ASK_AGAIN_MS);
  if (error instanceof Unauthorized) {
    return (
      <Notice bad>
        The server refused this browser's token. Reload the page, and enter the one that the server
        has now.
      </Notice>
    );
  }
  return (
    <Notice>
      The server does not answer. This page reconnects by itself; check that{" "}
      <code>jax-monitor serve</code> is running.
    </Notice>
  );
}

export function StatusBadge({ status }: { status: Status }) {
  return <span class={`status ${status}`}>{status}</span>;
}
