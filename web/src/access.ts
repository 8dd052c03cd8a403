import { useFetched } from "./fetched";

/** Whether this browser's token may change runs. */
export const useMayWrite = () => useFetched<{ write: boolean }>("api/access").data?.write ?? false;
