import { render } from "preact";
import "uplot/dist/uPlot.min.css";
import "./style.css";
import { ApiDocs } from "./pages/ApiDocs";
import { RunList } from "./pages/RunList";
import { RunPage } from "./pages/RunPage";

function page() {
  const path = location.pathname.slice(new URL(document.baseURI).pathname.length);
  if (path.startsWith("runs/")) return <RunPage id={decodeURIComponent(path.slice(5))} />;
  return path === "docs" ? <ApiDocs /> : <RunList />;
}

render(
  <>
    <nav class="top">
      <a class="brand" href="./">
        jax-monitor
      </a>
      <a href="./">Runs</a>
      <a href="docs">API</a>
    </nav>
    <main>{page()}</main>
  </>,
  document.body,
);
