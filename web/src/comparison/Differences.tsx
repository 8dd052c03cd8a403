import type { Contrast } from "../api";
import * as format from "../format";
import { pageOf, titleOf } from "../list/choice";
import { GroupCells, GroupHeaders, MEANS, RunsOf } from "../list/GroupTable";
import { Facts } from "../run/summary";
import { cssColour } from "../theme";
import { ranked } from "./colours";

const NAMED = 8;

interface Props {
  contrast: Contrast;
  grouped: boolean;
  order: string;
}

export function Differences({ contrast, grouped, order }: Props) {
  const { groups, columns, differing, same } = contrast;
  const hidden = differing.filter((key) => !columns.some((each) => each.key === key)).map(titleOf);
  return (
    <>
      <div class="sheet differences">
        <table
          class={grouped ? "stacking of-groups" : "stacking"}
          aria-label="Differences in config"
        >
          <thead>
            <tr>
              <th scope="col" class="optional">
                {grouped ? "Group" : "Run"}
              </th>
              <GroupHeaders {...{ columns, order }} />
            </tr>
          </thead>
          <tbody>
            {ranked(contrast).map((group) => (
              <tr key={group.key}>
                <th scope="row" class="who">
                  <i class="swatch" style={{ background: cssColour(group.colour) }} />
                  {grouped ? (
                    <RunsOf group={group} />
                  ) : (
                    <a href={pageOf(group.key)} title={group.key}>
                      <bdi>{group.names[0]}</bdi>
                    </a>
                  )}
                </th>
                <GroupCells {...{ group, groups, columns }} />
              </tr>
            ))}
          </tbody>
        </table>
      </div>
      <p class="note">
        {!differing.length && "Their configs do not differ."}
        {hidden.length > 0 && `They also differ in ${hidden.slice(0, NAMED).join(", ")}`}
        {hidden.length > NAMED && ` and ${format.count(hidden.length - NAMED)} more`}
        {hidden.length > 0 && "."}
        {grouped && ` ${MEANS}`}
      </p>
      {same.length > 0 && (
        <details class="same">
          <summary class="note">{format.plural(same.length, "setting")} that all share</summary>
          <Facts facts={same.map(([key, text]) => [titleOf(key), text])} />
        </details>
      )}
    </>
  );
}
