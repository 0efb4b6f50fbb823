// Tables of effects, each row with its interval drawn against no effect.

import { clipped, h, icon, sectionHead } from "./dom.js";
import {
  armName,
  crossesGuardrail,
  effectName,
  liftRange,
  outcomeOf,
  armsAreInstrument,
  declared,
  side,
  tone,
  writer,
} from "./effects.js";
import { confidence, count, liftText, pValue, UNKNOWN } from "./format.js";
import { outcomeChooser } from "./timeline.js";

export const EFFECTS_AT_ONCE = 40;

/** The size that fills half a plot. One very wide interval runs off the edge rather than flatten the rest. */
function reachOf(effects, margin = 0) {
  const known = effects.filter((effect) => effect.estimate != null);
  const ends = known.map(({ estimate, cs, adjusted_cs }) =>
    Math.max(...(adjusted_cs ?? cs ?? [estimate]).map(Math.abs)),
  );
  const typical = ends.toSorted((a, b) => a - b)[Math.floor((ends.length - 1) / 2)];
  const estimates = known.map(({ estimate }) => 1.2 * Math.abs(estimate));
  return Math.max(...estimates, ...[...ends, 1.1 * margin].filter((end) => end <= 5 * typical)) || 1;
}

export function intervalPlot(effect, colour, reach = reachOf([effect]), margin = null) {
  const place = (value) => Math.min(Math.max(50 + (47 * value) / reach, 0), 100);
  const at = (value) => `${place(value).toFixed(1)}%`;
  const bar = (kind, ends) =>
    ends && h(`line.${kind}`, { x1: at(ends[0]), x2: at(ends[1]), y1: "50%", y2: "50%" });
  const width = margin && `${(place(margin) - place(-margin)).toFixed(1)}%`;
  return h(
    `svg.interval.${colour}`,
    { "aria-hidden": "true" },
    margin > 0 && h("rect.margin", { x: at(-margin), width, height: "100%" }),
    h("line.zero", { x1: "50%", x2: "50%", y2: "100%" }),
    bar("whisker", effect.adjusted_cs),
    bar("bar", effect.cs),
    effect.estimate != null && h("circle", { cx: at(effect.estimate), cy: "50%", r: 4 }),
  );
}

export function effectValue(model, effect, colour) {
  const direction = colour !== "plain" && (side(effect) > 0 ? "up" : "down");
  const clear = direction && h("span", { title: "Clear of no effect" }, icon(direction));
  return h(`strong.value.${colour}`, clear, writer(model, effect).value(effect.estimate));
}

const stacked = (top, bottom) => [h("div", top), bottom && h("div.note", bottom)];

/** The optional columns that at least one of the rows can fill. */
function columnsFor(spec, effects) {
  const write = (effect) => writer(spec.model, effect);
  const inRatios = declared(spec.model).ratio != null;
  const columns = [
    {
      title: "Lift",
      has: (effect) => effect.lift,
      cell: ({ lift }) => stacked(liftText(lift.estimate), lift.cs && liftRange(lift.cs)),
    },
    {
      title: "Logarithm",
      has: (effect) => inRatios && effect.estimate != null,
      cell: (effect) => writer(null, effect).value(effect.estimate),
    },
    {
      title: "Mean",
      minor: true,
      has: (effect) => effect.arm_mean != null && !inRatios,
      cell: (effect) =>
        stacked(write(effect).level(effect.arm_mean), `from ${write(effect).level(effect.control_mean)}`),
    },
    {
      title: "Unadjusted",
      minor: true,
      has: (effect) => effect.unadjusted != null && spec.covariates.length > 0,
      cell: (effect) => writer(null, effect).value(effect.unadjusted),
    },
    {
      title: "Recent",
      minor: true,
      has: (effect) => effect.recent?.estimate != null,
      cell: (effect) =>
        stacked(write(effect).value(effect.recent.estimate), `last ${count(effect.recent.n)}`),
    },
    {
      title: effects.some(isCorrected) ? "Corrected p" : "p-value",
      minor: true,
      has: (effect) => effect.p_value != null,
      cell: (effect) => pValue(effect.adjusted_p_value ?? effect.p_value),
    },
  ];
  return columns.filter((column) => effects.some(column.has));
}

const isCorrected = ({ cs, adjusted_cs }) => Boolean(cs && adjusted_cs && adjusted_cs[0] < cs[0]);

/** Each row is {group, heading, label, note, effect}; rows of one group and term share a scale. */
function table({ spec, result }, firstTitle, rows, pages) {
  const columns = columnsFor(
    spec,
    rows.map((row) => row.effect),
  );
  const scaleOf = ({ group, effect }) => JSON.stringify([group, effect.term]);
  const peers = Map.groupBy(rows, scaleOf);
  const cellClass = (column) => ({ class: column.minor ? "number minor" : "number" });

  function line(row) {
    const { effect } = row;
    const colour = tone(spec, result, effect);
    const { margin } = outcomeOf(spec, effect);
    const reach = reachOf(
      peers.get(scaleOf(row)).map((peer) => peer.effect),
      margin,
    );
    const plot = intervalPlot(effect, colour, reach, margin);
    const range = effect.cs && writer(spec.model, effect).range(effect.cs);
    const why = effect.reason && h("span.note.reason", { title: effect.reason }, effect.reason);
    const optional = (column) =>
      column.has(effect) ? column.cell(effect) : h("span.note", { title: effect.reason }, UNKNOWN);
    return h(
      "tr",
      h("th", { scope: "row" }, stacked(clipped(row.label), row.note)),
      h("td.number", stacked(effectValue(spec.model, effect, colour), range)),
      h("td.drawn", effect.cs || !why ? plot : why),
      columns.map((column) => h("td", cellClass(column), optional(column))),
    );
  }

  const body = (members) =>
    h(
      "tbody",
      h(
        "tr.group",
        h("th", { colspan: 3 + columns.length, scope: "rowgroup" }, h("div", members[0].heading())),
      ),
      members.map(line),
    );
  const head = h(
    "tr",
    h("th", firstTitle),
    h("th.number", declared(spec.model).ratio ?? "Effect"),
    h("th.drawn", rows.some(({ effect }) => effect.cs) && "No effect"),
    columns.map((column) => h("th", cellClass(column), column.title)),
  );
  const groups = [...Map.groupBy(pages.take(rows), (row) => row.group).values()];
  return [h("table.effects", h("thead", head), groups.map(body)), pages.more(rows)];
}

export function effectsSection(state, pages) {
  const { spec, result } = state;
  const arms = new Map(result.arms.map((arm) => [arm.arm, arm]));
  const note = (effect) => {
    if (crossesGuardrail(result, effect)) return h("span.crossed", "guardrail crossed");
    return arms.get(effect.arm)?.allocation === 0 && "stopped";
  };
  const many = result.effects.length > EFFECTS_AT_ONCE;
  const chosen = (effect) => many && effect.outcome === state.outcome;
  const rows = result.effects
    .toSorted((a, b) => chosen(b) - chosen(a))
    .map((effect) => ({
      group: effect.outcome,
      heading: () => outcomeHeading(result, outcomeOf(spec, effect)),
      label: effectName(spec, effect),
      note: note(effect),
      effect,
    }));
  const byArm = !armsAreInstrument(spec) && result.effects.some((effect) => effect.arm != null);
  const explanation = [
    byArm && `Compared with ${armName(spec, spec.control)}.`,
    result.effects.some(({ cs }) => cs) && `Bars are ${confidence(spec)} confidence sequences.`,
    result.effects.some(isCorrected) && "Thin lines hold for all rows at once.",
    spec.outcomes.some((outcome) => outcome.margin) && "Shading is the margin.",
  ];
  const head = sectionHead(
    "All effects",
    explanation.filter(Boolean).join(" "),
    many && outcomeChooser(state),
  );
  return [head, table(state, byArm && !spec.modifiers.length ? "Arm" : "Term", rows, pages)];
}

function outcomeHeading(result, { name, role, direction, margin, numerator, denominator }) {
  const facts = [
    result.verdict && role,
    result.verdict && (direction === "up" ? "higher is better" : "lower is better"),
    numerator && `${numerator} per ${denominator}`,
    margin && `margin ${margin}`,
  ];
  return [clipped(name), h("span.note", facts.filter(Boolean).join(" · "))];
}

export function segmentsSection(state, pages) {
  const { spec, result, outcome } = state;
  const rows = result.segments.flatMap(({ column, level, n, effects }) =>
    effects
      .filter((effect) => effect.outcome === outcome)
      .map((effect) => ({
        group: JSON.stringify([column, effect.arm]),
        heading: () => [clipped(column), h("span.note", `${effectName(spec, effect)} on ${outcome}`)],
        label: level,
        note: `n = ${count(n)}`,
        effect,
      })),
  );
  const inGroups = [...Map.groupBy(rows, (row) => row.group).values()].flat();
  const note = "Leads to follow up: among many segments, one will often stand out by chance.";
  return [sectionHead("Segments", note, outcomeChooser(state)), table(state, "Segment", inGroups, pages)];
}
