import { useEffect, useRef } from "preact/hooks";
import { useQuery } from "../data/hooks";
import { Disconnected } from "../parts/notices";
import { useStore } from "../store";
import { theme } from "../theme";

/** Swagger UI, which is many times the size of the dashboard, and so is fetched only here. */
async function showViewer(domNode: HTMLElement, api: object): Promise<void> {
  const [{ default: SwaggerUI }] = await Promise.all([
    import("swagger-ui-dist/swagger-ui-bundle.js"),
    import("swagger-ui-dist/swagger-ui.css"),
  ]);
  // Only the browser knows a proxy's sub-path.
  const servers = [{ url: document.baseURI.replace(/\/$/, "") }];
  SwaggerUI({ domNode, spec: { ...api, servers }, validatorUrl: null });
}

export function ApiDocs() {
  const { data: api, error } = useQuery("openapi", {});
  const host = useRef<HTMLDivElement>(null);
  const dark = useStore(theme) === "dark";

  useEffect(() => {
    document.title = "API · jax-monitor";
    if (api && host.current) showViewer(host.current, api);
  }, [api]);
  useEffect(() => {
    document.documentElement.classList.toggle("dark-mode", dark);
  }, [dark]);

  if (!api) return error ? <Disconnected /> : <p class="quiet">Loading…</p>;
  return (
    <div class="api">
      <a href="openapi.json">openapi.json</a>
      <div ref={host} />
    </div>
  );
}
