// Who benefits: the effect in each fifth by predicted effect, and what treating only some would earn.

import { badge, h, named, sectionHead } from "./dom.js";
import { armName, directionText, isFifth, outcomeOf } from "./effects.js";
import { percent } from "./format.js";
import { table } from "./intervals.js";

const MODIFIERS_SHOWN = 8;
const FIFTHS = { "fifth 1": "lowest predicted", "fifth 5": "highest predicted" };

export function targetingSection(state, pages) {
  const { spec, result } = state;
  const note =
    "Each event is judged by a model that had not seen it. A policy's gain is for each unit, net of the cost.";
  const rows = result.targeting.flatMap((found) => rowsOf(spec, result, found));
  return (
    rows.length > 0 && [
      sectionHead("Who benefits", note),
      table(state, "Group", rows, pages),
      result.targeting.map((found) => importance(spec, found)),
    ]
  );
}

function rowsOf(spec, result, { outcome, arm, varies, share_treated: share, over_everyone: overEveryone }) {
  const own = result.effects.filter((effect) => effect.outcome === outcome && effect.arm === arm);
  const finding = varies ? badge("info", "effect", "Varies") : badge("plain", "level", "No variation found");
  const heading = () => [
    h("span", named(armName(spec, arm)), " on ", named(outcome)),
    h("span.note", directionText(outcomeOf(spec, { outcome }))),
    finding,
  ];
  const shared = { group: JSON.stringify([outcome, arm]), heading, scale: "all" };
  const treats = share != null && `treats ${percent(share)}`;
  const policy = own.find(({ term }) => term === "policy");
  return [
    ...own
      .filter(isFifth)
      .map((effect) => ({ label: effect.term.replace("f", "F"), note: FIFTHS[effect.term], effect })),
    { label: "Policy, against treating nobody", note: treats, effect: policy },
    { label: "Policy, against treating everyone", note: treats, effect: overEveryone },
  ].map((row) => ({ ...shared, ...row }));
}

function importance(spec, { outcome, arm, importance: shares }) {
  const row = ([modifier, share]) =>
    h(
      "li",
      named(modifier),
      h(
        "svg.share",
        { "aria-hidden": "true" },
        h("rect", { width: `${100 * share}%`, height: "100%", rx: 2 }),
      ),
      h("span.number", percent(share)),
    );
  const foremost = Object.entries(shares).sort(([, a], [, b]) => b - a);
  return (
    foremost.length > 0 &&
    h(
      "div.importance",
      h("h3", "What the effect of ", named(armName(spec, arm)), " on ", named(outcome), " varies with"),
      h("ul", foremost.slice(0, MODIFIERS_SHOWN).map(row)),
    )
  );
}
