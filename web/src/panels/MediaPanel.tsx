// A text, a table, an image or a video at one step: of one run, or of several side by side.

import type { ComponentChildren } from "preact";
import { useEffect, useState } from "preact/hooks";
import { useKeyedAddress } from "../address";
import type { Media } from "../api";
import { useQuery } from "../data/hooks";
import type { Feed, Params } from "../data/source";
import * as format from "../format";
import type { Entry } from "../leaves";
import { Dialog, RowSlider } from "../parts/controls";
import { cssColour } from "../theme";
import { Frames, PictureBox, pixelNotes } from "./Frames";
import { Blank, Panel } from "./Panel";
import { SortedTable } from "./SortedTable";
import { RepeatField, useRepeat } from "./tensors";

export interface MediaTopic {
  feed: Feed;
  entry: Entry;
  chain: number;
  /** Of its run, where runs are compared. */
  name?: string;
  colour?: string;
}

interface Props {
  /** Names it in the address. */
  id: string;
  name: string;
  topics: MediaTopic[];
  heading?: ComponentChildren;
  tools?: ComponentChildren;
  size?: "wide" | "large";
}

export function MediaPanel({ id, name, topics, heading, tools, size }: Props) {
  const [enlarged, setEnlarged] = useState(false);
  const enlarge = (
    <button type="button" class="switch" onClick={() => setEnlarged(true)}>
      enlarge
    </button>
  );
  return (
    <Panel {...{ name, heading, size }} tools={[enlarge, tools]}>
      <Steps {...{ id, topics }} large={size === "large"} onEnlarge={() => setEnlarged(true)} />
      {enlarged && (
        <Dialog title={name} onClose={() => setEnlarged(false)}>
          <div class="enlarged">
            <header>
              <bdi class="title">{name}</bdi>
              <button type="button" onClick={() => setEnlarged(false)}>
                Close
              </button>
            </header>
            <Steps {...{ id, topics }} large />
          </div>
        </Dialog>
      )}
    </Panel>
  );
}

interface StepsProps extends Pick<Props, "id" | "topics"> {
  large: boolean;
  onEnlarge?(): void;
}

/** The topics at one step, and the slider that they share. */
function Steps({ topics, ...props }: StepsProps) {
  const [kept, setStep] = useKeyedAddress("at", props.id);
  const step = kept.whole("value");
  const [found, setFound] = useState<Record<string, Media | undefined>>({});
  const keyOf = ({ feed, entry }: MediaTopic) => `${feed.runId} ${entry.id}`;
  const all = topics.flatMap((topic) => found[keyOf(topic)] ?? []);
  return (
    <>
      <div class="sides">
        {topics.map((topic) => (
          <Side
            key={keyOf(topic)}
            {...{ ...props, topic, step }}
            onMedia={(media) => setFound((old) => ({ ...old, [keyOf(topic)]: media }))}
          />
        ))}
      </div>
      {all.length > 0 && <StepSlider {...{ all, step }} onStep={setStep} />}
    </>
  );
}

interface SliderProps {
  all: Media[];
  /** Undefined while it follows the newest row. */
  step?: number;
  onStep(step: number | undefined): void;
}

function StepSlider({ all, step, onStep }: SliderProps) {
  const near = all.flatMap(({ previous, step, next }) => [previous, step, next]);
  const first = Math.min(...all.map(({ first }) => first));
  const last = Math.max(...all.map(({ last }) => last));
  const shown = Math.max(first, ...all.flatMap((m) => (m.step <= (step ?? last) ? m.step : [])));
  const previous = Math.max(first, ...near.filter((each) => each < shown));
  const next = Math.min(last, ...near.filter((each) => each > shown));
  const go = (to: number) => onStep(to < last ? to : undefined);
  if (first === last) return null;
  return (
    <div class="slider">
      <button type="button" aria-label="Earlier step" onClick={() => go(previous)}>
        ‹
      </button>
      <RowSlider {...{ first, previous, next, last, go }} value={step ?? last} />
      <button type="button" aria-label="Later step" onClick={() => go(next)}>
        ›
      </button>
    </div>
  );
}

/** An answer may be megabytes long, so the next is asked for only once the last has come. */
function useMedia(params: Params<"media">, rows: number) {
  const [asked, setAsked] = useState<{ params: typeof params; rows: number; before?: Media }>({
    params,
    rows,
  });
  const { data, error } = useQuery("media", asked.params, undefined, asked.rows);
  const outdated = JSON.stringify([params, rows]) !== JSON.stringify([asked.params, asked.rows]);
  const waiting = data === asked.before && !error;
  useEffect(() => {
    if (outdated && !waiting) setAsked({ params, rows, before: data });
  });
  return { data, error, busy: outdated || waiting };
}

/** Of the entry's series and its siblings. */
function rowsOf({ feed: { view }, entry }: MediaTopic): number {
  const name = view.layouts.find(({ folder }) => folder === entry.folder)?.name;
  const folders = new Set(view.layouts.flatMap((each) => (each.name === name ? each.folder : [])));
  const series = view.state?.series.filter(({ folder }) => folders.has(folder)) ?? [];
  return series.reduce((sum, { rows }) => sum + rows, 0);
}

interface SideProps extends Omit<StepsProps, "topics"> {
  topic: MediaTopic;
  step?: number;
  onMedia(media?: Media): void;
}

function Side({ id, topic, step, large, onEnlarge, onMedia }: SideProps) {
  const { feed, entry, chain, name, colour } = topic;
  const leaf = { run: feed.runId, folder: entry.folder, leaf: entry.index, chain };
  const { data, error, busy } = useMedia(
    { ...leaf, step, repeat: useRepeat(), large: large && entry.dtype !== "string" },
    rowsOf(topic),
  );
  useEffect(() => onMedia(data), [data]);
  return (
    <div class="side" aria-busy={busy}>
      {name && (
        <p class="whose">
          <i style={{ background: colour && cssColour(colour) }} />
          <bdi>{name}</bdi>
        </p>
      )}
      {error || !data ? (
        <Blank problem={error?.message} busy />
      ) : (
        <>
          <Content {...{ id, onEnlarge }} media={data} label={entry.fullName} />
          <p class="note">
            <RepeatField head={data} />
            <span class="value">step {format.count(data.step)}</span>
            {data.pixels && pixelNotes(data.pixels)}
          </p>
        </>
      )}
    </div>
  );
}

interface ContentProps extends Pick<StepsProps, "id" | "onEnlarge"> {
  media: Media;
  label: string;
}

function Content({ id, media: { kind, text, pixels }, label, onEnlarge }: ContentProps) {
  if (pixels) return <Frames {...{ pixels, label, onEnlarge }} />;
  if (kind === "table") return <SortedTable {...{ id, label }} json={text ?? ""} />;
  if (kind === "text") {
    return (
      // biome-ignore lint/a11y/noNoninteractiveTabindex: so that the keyboard can scroll it
      <pre class="sample" dir="auto" tabIndex={0}>
        {text || <span class="quiet">This text is empty.</span>}
      </pre>
    );
  }
  return (
    <PictureBox onEnlarge={onEnlarge}>
      <img src={text ?? ""} alt={label} />
    </PictureBox>
  );
}
