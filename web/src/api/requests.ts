// The server's addresses, and asking it over HTTP.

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
