/** Nested settings as dotted names. */
export function settings(value: unknown, name = ""): [string, string][] {
  if (typeof value !== "object" || value === null || Array.isArray(value)) {
    return [[name || "config", typeof value === "string" ? value : JSON.stringify(value)]];
  }
  return Object.entries(value).flatMap(([key, item]) =>
    settings(item, name ? `${name}.${key}` : key),
  );
}
