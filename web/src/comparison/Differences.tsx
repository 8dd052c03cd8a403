import { type Contrast, runPage } from "../api";
import * as format from "../format";
import { Headers } from "../list/cells";
import { titleOf } from "../list/choice";
import { GroupValues, RunsOf, Statuses } from "../list/GroupTable";
import { cssColour } from "../theme";
import { colourAt } from "./colours";

const NAMED = 8;

interface Props {
  contrast: Contrast;
  grouped: boolean;
  order: string;
}

export function Differences({ contrast, grouped, order }: Props) {
  const { groups, ranking, columns, differing, same } = contrast;
  const places = new Map(groups.map(({ key }, at) => [key, at]));
  const hidden = differing.filter((key) => !columns.some((each) => each.key === key)).map(titleOf);
  return (
    <>
      <div class="sheet differences">
        <table aria-label="Differences in config">
          <thead>
            <tr>
              <th scope="col">{grouped ? "Group" : "Run"}</th>
              <th scope="col" class="optional">
                Status
              </th>
              <Headers {...{ columns, order }} />
            </tr>
          </thead>
          <tbody>
            {ranking.map((key) => {
              const at = places.get(key) ?? 0;
              const group = groups[at];
              return (
                group && (
                  <tr key={key}>
                    <th scope="row">
                      <i class="swatch" style={{ background: cssColour(colourAt(at)) }} />
                      {grouped ? (
                        <RunsOf group={group} />
                      ) : (
                        <a href={runPage(key)} title={key}>
                          <bdi>{group.names[0]}</bdi>
                        </a>
                      )}
                    </th>
                    <td class="optional">
                      <Statuses group={group} />
                    </td>
                    <GroupValues {...{ group, groups, columns }} />
                  </tr>
                )
              );
            })}
          </tbody>
        </table>
      </div>
      <p class="note">
        {!differing.length && "Their configs do not differ."}
        {differing.length > 0 &&
          same > 0 &&
          `Settings that are the same in all: ${format.count(same)}.`}
        {hidden.length > 0 && ` They also differ in ${hidden.slice(0, NAMED).join(", ")}`}
        {hidden.length > NAMED && ` and ${format.count(hidden.length - NAMED)} more`}
        {hidden.length > 0 && "."}
        {grouped && " Each result is the mean of a group's runs, with the least and the greatest."}
      </p>
    </>
  );
}
