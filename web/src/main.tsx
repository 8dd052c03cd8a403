import { render } from "preact";
import { followAddress, useAddress } from "./address";
import { useQuery } from "./data/hooks";
import { openReport } from "./data/report";
import { server } from "./data/server";
import { SourceContext } from "./data/source";
import * as format from "./format";
import { ApiDocs } from "./pages/ApiDocs";
import { Bin } from "./pages/Bin";
import { Comparison } from "./pages/Comparison";
import { RunList } from "./pages/RunList";
import { RunPage } from "./pages/RunPage";
import { useStore } from "./store";
import { followTheme, switchTheme, theme } from "./theme";
import "./styles/theme.css";
import "./styles/elements.css";
import "./styles/page.css";
import "./styles/tables.css";
import "./styles/run.css";
import "./styles/panels.css";
import "./styles/list.css";

function Page() {
  const address = useAddress();
  const path = location.pathname.slice(new URL(document.baseURI).pathname.length);
  if (path.startsWith("runs/")) return <RunPage id={decodeURIComponent(path.slice(5))} />;
  if (path === "docs") return <ApiDocs />;
  if (address.text("compare") || address.text("view") === "compare") return <Comparison />;
  return address.text("view") === "bin" ? <Bin /> : <RunList />;
}

function ThemeButton() {
  return (
    <button type="button" class="switch" onClick={switchTheme}>
      {useStore(theme) === "dark" ? "Light" : "Dark"} theme
    </button>
  );
}

/** What this browser's login allows, and the way out of it. A server without a token has none. */
function Login() {
  const { data: rights } = useQuery("rights", {});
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

const Dashboard = () => (
  <SourceContext.Provider value={server}>
    <nav class="top" aria-label="Pages">
      <a class="brand" href="./">
        jax-monitor
      </a>
      <a href="./">Runs</a>
      <a href="docs">API</a>
      <ThemeButton />
      <Login />
    </nav>
    <main>
      <Page />
    </main>
  </SourceContext.Provider>
);

/** One run's page, from the answers in `data`. */
async function showReport(data: HTMLElement): Promise<void> {
  const { source, view } = await openReport(data.textContent);
  render(
    <SourceContext.Provider value={source}>
      <header class="top">
        <span class="brand">jax-monitor</span>
        <span class="quiet">Report of {format.date(Number(data.dataset.made))}</span>
        <ThemeButton />
      </header>
      <main class="report">
        <RunPage id={view.state?.id ?? ""} />
      </main>
    </SourceContext.Provider>,
    document.body,
  );
}

followAddress();
followTheme();
const report = document.getElementById("report");
if (report) showReport(report);
else render(<Dashboard />, document.body);
