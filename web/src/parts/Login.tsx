import type { Rights } from "../api";
import { useFetched } from "../fetched";

/** What this browser's login allows, and the way out of it. A server without a token has none. */
export function Login() {
  const { data: rights } = useFetched<Rights>("api/access");
  if (!document.querySelector('meta[name="signed-in"]')) return null;
  return (
    <form class="login" method="post" action="sign-out">
      {rights && !rights.write && (
        <span class="warn" title="This token can look at runs, and cannot change them">
          Read-only
        </span>
      )}
      <button type="submit" class="switch">
        Sign out
      </button>
    </form>
  );
}
