import { useMayWrite } from "../access";
import { adjust, useAddress } from "../address";
import type { Describing } from "../api";
import { NumberField } from "../parts/NumberField";
import { useAmending } from "../run/amending";
import type { Run } from "../run/context";

/** The step from which a series' rows count as draws: the address's, or else the stored one. */
export function useWarmup(run: Run, folder: string): number | undefined {
  const tried = useAddress().whole("warmup");
  const { warmupApart, description } = run.series(folder);
  return warmupApart ? undefined : (tried ?? description.warmup ?? undefined);
}

/** Says whether a series is draws, and where its warm-up ends. Without the right to, tries a cut. */
export function Statement({ run, folder }: { run: Run; folder: string }) {
  const mayWrite = useMayWrite();
  const [describe, failure] = useAmending(run.state.id, "describe");
  const { name, role, description, warmupApart } = run.series(folder);
  const warmup = useWarmup(run, folder);
  const say = (changes: Partial<Describing>) =>
    describe({ series: name, draws: description.draws, warmup: description.warmup, ...changes });
  const store = (step?: number) =>
    say({ warmup: step ?? null }).then((stored) => stored && adjust({ warmup: null }));

  return (
    <>
      {mayWrite && (role === null || role === "draws") && (
        <label class="field" title="Whether health judges this series as a sampler's draws">
          <input
            type="checkbox"
            checked={role === "draws"}
            onClick={(event) => {
              event.preventDefault(); // it shows what is stored
              say({ draws: role !== "draws" });
            }}
          />
          Judge as draws
        </label>
      )}
      {!warmupApart && (
        <NumberField
          label="Warm-up ends at step"
          placeholder="none"
          value={warmup}
          onValue={(step) => (mayWrite ? store(step) : adjust({ warmup: step }))}
        />
      )}
      {mayWrite && warmup !== undefined && warmup !== description.warmup && (
        <button type="button" onClick={() => store(warmup)}>
          Store this cut
        </button>
      )}
      {failure}
    </>
  );
}
