import { useState } from "preact/hooks";

const DEFAULT_SERVER = "http://127.0.0.1:8765";

function script(): string {
  const server = document.baseURI.replace(/\/$/, "");
  const target = server === DEFAULT_SERVER ? "" : `, server=${JSON.stringify(server)}`;
  return `import jax, jax.numpy as jnp
import monitor_client as mc

def step(x, i):
    x = 0.99 * x + 0.1 * jax.random.normal(jax.random.key(i), x.shape)
    mc.snapshot("walk", {"position": x, "norm": jnp.linalg.norm(x)}, i, every=10)
    mc.progress(i, 10_000)
    return x, None

with mc.run("first run"${target}):
    jax.lax.scan(step, jnp.zeros(16), jnp.arange(10_000))
`;
}

export function FirstRun() {
  const [copied, setCopied] = useState(false);
  const copy = () => navigator.clipboard.writeText(script()).then(() => setCopied(true));
  return (
    <section class="first-run">
      <h1>No runs yet</h1>
      <p>
        Paste these lines into Python, and the run appears here. If this server has a token, set{" "}
        <code>JAX_MONITOR_TOKEN</code> first.
      </p>
      <pre>{script()}</pre>
      {navigator.clipboard && (
        <button type="button" onClick={copy}>
          {copied ? "Copied" : "Copy"}
        </button>
      )}
    </section>
  );
}
