import { useEffect, useRef, useState } from "preact/hooks";
import type { Leaf } from "../api";
import * as format from "../format";
import { Cells, type Head } from "../live/cells";
import type { Feed } from "../live/feed";
import { Heatmap } from "./Heatmap";
import { LineChart } from "./LineChart";

export interface Picture {
  head: Head;
  cells: Float64Array[];
}

interface Props {
  feed: Feed;
  folder: string;
  index: number;
  title: string;
  leaf: Leaf;
  /** A line chart shows all of these, and a heatmap only `chain`. */
  chains: number[];
  chain: number;
  manyChains: boolean;
}

/** One leaf. It is subscribed to only while it is on screen or nearly so. */
export function Panel({ feed, folder, index, title, leaf, chains, chain, manyChains }: Props) {
  const element = useRef<HTMLElement>(null);
  const [visible, setVisible] = useState(false);
  const [picture, setPicture] = useState<Picture>();
  const [problem, setProblem] = useState<string>();
  const size = leaf.shape.reduce((a, b) => a * b, 1);
  const wanted = (size === 1 ? chains : [chain]).join();

  useEffect(() => {
    const observer = new IntersectionObserver(
      (entries) => setVisible(entries.at(-1)?.isIntersecting ?? false),
      { rootMargin: "400px" },
    );
    if (element.current) observer.observe(element.current);
    return () => observer.disconnect();
  }, []);

  useEffect(() => {
    if (!visible || !size) return;
    const cells = new Cells();
    let frame = 0;
    const stop = feed.watch({
      folder,
      leaf: index,
      chains: wanted.split(",").map(Number),
      onFailure: setProblem,
      onUpdate(update) {
        cells.apply(update);
        cancelAnimationFrame(frame);
        frame = requestAnimationFrame(() => {
          setProblem(undefined);
          setPicture({ head: update.head, cells: cells.all() });
        });
      },
    });
    return () => {
      stop();
      cancelAnimationFrame(frame);
    };
  }, [feed, folder, index, wanted, visible, size]);

  function body() {
    if (problem) return <p class="blank bad">{problem}</p>;
    if (!size) return <p class="blank">This array has no elements.</p>;
    if (!picture?.cells.length) return <p class="blank">Loading…</p>;
    return size === 1 ? <LineChart {...picture} /> : <Heatmap {...picture} shape={leaf.shape} />;
  }

  return (
    <figure class="panel" ref={element} aria-label={title}>
      <figcaption>
        <bdi class="title" title={title}>
          {title}
        </bdi>
        {leaf.dtype.startsWith("complex") && <span class="quiet">modulus</span>}
        {size > 1 && manyChains && <span class="quiet">chain {chain}</span>}
        <code class="type">{format.leafType(leaf)}</code>
      </figcaption>
      {body()}
    </figure>
  );
}
