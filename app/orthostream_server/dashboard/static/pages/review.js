// What a new stream would start from, shown before it is created.

import { badge, h, named } from "../view/dom.js";
import { count, counted, inWords, percent } from "../view/format.js";
import { problemItem } from "../view/summary.js";

function armsTable(arms, title) {
  const total = Object.values(arms).reduce((sum, n) => sum + n, 0);
  const row = ([arm, n]) =>
    h(
      "tr",
      h("th", { scope: "row" }, named(arm || "(no arm)")),
      h("td.number", count(n)),
      h("td.number", percent(total ? n / total : null, 1)),
    );
  const head = h("tr", h("th", "Arm"), h("th.number", title), h("th.number", "Share"));
  return (
    Object.keys(arms).length > 0 &&
    h("table.compact", h("thead", head), h("tbody", Object.entries(arms).map(row)))
  );
}

export function problemList(problems) {
  const items = problems.map((problem) => problemItem(problem.serious ? "bad" : "warn", problem));
  return items.length ? h("ul.faults", items) : h("p", badge("good", "check", "No problems found"));
}

export const causesText = (causes) =>
  Object.entries(causes)
    .map(([cause, n]) => `${inWords(cause).toLowerCase()} (${count(n)})`)
    .join(", ");

export function fileReview(title, { spec, rows, observations, arms, skipped, problems }) {
  const noun = spec.unit ? "user" : "observation";
  return [
    h("h2", "In ", named(title)),
    h("p", `${counted(rows, "row")} make ${counted(observations, noun)}.`),
    Object.keys(skipped).length > 0 && h("p", `Left out: ${causesText(skipped)}.`),
    armsTable(arms, `${inWords(noun)}s`),
    problemList(problems),
  ];
}

export const unusableProblems = ({ unusable }) =>
  Object.entries(unusable).map(([code, { count: n, meaning }]) => ({
    code,
    message: `${meaning} The source has skipped ${count(n)} like that.`,
  }));

export function sourceReview(source, experiment) {
  const known = Object.hasOwn(source.experiments, experiment);
  const unseen = { code: "no_exposures", message: "The source has had no exposure to this experiment yet." };
  return [
    h("h2", "In ", named(source.name), " so far"),
    known && armsTable(source.experiments[experiment], "Exposures"),
    problemList([...(known ? [] : [unseen]), ...source.problems, ...unusableProblems(source)]),
  ];
}
