import { Refusal } from "../api";
import { Disconnected, Notice } from "./Notice";

/** Why a page's request failed, if it did. */
export function Trouble({ error }: { error?: Error }) {
  if (!error) return null;
  return error instanceof Refusal ? <Notice bad>{error.message}</Notice> : <Disconnected />;
}
