import type { Rights } from "./api";
import { useFetched } from "./fetched";

/** Whether this browser's token may change runs. */
export const useMayWrite = () => useFetched<Rights>("api/access").data?.write ?? false;
