// The browser's storage, which a frame in a notebook may be denied.

export function unlessDenied<T>(use: () => T): T | undefined {
  try {
    return use();
  } catch {
    return undefined;
  }
}

export const leaveForNextPage = (key: string, value: unknown) =>
  unlessDenied(() => sessionStorage.setItem(key, JSON.stringify(value)));

/** What an earlier page in this tab left under `key`. It can be taken once. */
export const takeFromLastPage = <T>(key: string): T | undefined =>
  unlessDenied(() => {
    const text = sessionStorage.getItem(key);
    sessionStorage.removeItem(key);
    return text === null ? undefined : JSON.parse(text);
  });
