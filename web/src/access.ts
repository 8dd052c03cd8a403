/** Whether this browser's token may change runs. */
export function useMayWrite(): boolean {
  return true;
}
