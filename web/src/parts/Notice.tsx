import type { ComponentChildren } from "preact";
import type { Status } from "../api";

export function Notice({ bad, children }: { bad?: boolean; children: ComponentChildren }) {
  return (
    <div class={bad ? "notice alarm" : "notice"} role={bad ? "alert" : "status"}>
      {children}
    </div>
  );
}

export function Disconnected() {
  return (
    <Notice>
      The server does not answer. This page reconnects by itself; check that{" "}
      <code>jax-monitor serve</code> is running, and reload if its token has changed.
    </Notice>
  );
}

export function StatusBadge({ status }: { status: Status }) {
  return <span class={`status ${status}`}>{status}</span>;
}
