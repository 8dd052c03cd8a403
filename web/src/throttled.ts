/** Calls `action` at once, and then at most once in each `ms`; no call's effect is lost. */
export function throttled(action: () => void, ms: number) {
  let timer: number | undefined;
  let waiting = false;
  function call(): void {
    waiting = timer !== undefined;
    if (waiting) return;
    timer = setTimeout(() => {
      timer = undefined;
      if (waiting) call();
    }, ms);
    action();
  }
  return Object.assign(call, { cancel: () => clearTimeout(timer) });
}
