// Tables of effects, each row with its interval drawn against no effect.

import { h, icon, named, sectionHead } from "./dom.js";
import {
  armName,
  armsAreInstrument,
  crossesGuardrail,
  declared,
  directionText,
  earlyEffect,
  earlyTone,
  effectName,
  isStopped,
  liftRange,
  marginOf,
  outcomeOf,
  side,
  termNote,
  tone,
  writer,
} from "./effects.js";
import { confidence, count, duration, liftText, pValue, quantileName, UNKNOWN } from "./format.js";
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
      cell: ({ lift }) => stacked(liftText(lift.estimate, lift.cs), lift.cs && liftRange(lift.cs)),
    },
    {
      title: "Logarithm",
      has: (effect) => inRatios && effect.estimate != null,
      cell: (effect) => writer(null, effect).value(effect.estimate),
    },
    {
      title: effects.some((effect) => outcomeOf(spec, effect).quantile) ? "Level" : "Mean",
      has: (effect) => effect.arm_mean != null && !inRatios,
      cell: (effect) =>
        stacked(write(effect).level(effect.arm_mean), `from ${write(effect).level(effect.control_mean)}`),
    },
    {
      title: "Unadjusted",
      has: (effect) => effect.unadjusted != null && spec.covariates.length > 0,
      cell: (effect) => writer(null, effect).value(effect.unadjusted),
    },
    {
      title: "Recent",
      has: (effect) => effect.recent?.estimate != null,
      cell: (effect) =>
        stacked(write(effect).value(effect.recent.estimate), `last ${count(effect.recent.n)}`),
    },
    {
      title: effects.some(isCorrected) ? "Corrected p" : "p-value",
      has: (effect) => effect.p_value != null,
      cell: (effect) => pValue(effect.adjusted_p_value ?? effect.p_value),
    },
  ];
  return columns.filter((column) => effects.some(column.has));
}

const isCorrected = ({ cs, adjusted_cs }) => Boolean(cs && adjusted_cs && adjusted_cs[0] < cs[0]);

/**
 * Each row is {group, heading, label, note, effect}, and may set its own `colour` and `scale`. By default,
 * rows of one group and term share a scale.
 */
export function table({ spec, result }, firstTitle, rows, pages) {
  const columns = columnsFor(
    spec,
    rows.map((row) => row.effect),
  );
  const scaleOf = ({ group, effect, scale }) => JSON.stringify([group, scale ?? effect.term]);
  const peers = Map.groupBy(rows, scaleOf);

  function line(row) {
    const { effect } = row;
    const colour = row.colour ?? tone(spec, result, effect);
    const margin = marginOf(spec, effect);
    const reach = reachOf(
      peers.get(scaleOf(row)).map((peer) => peer.effect),
      margin,
    );
    const plot = intervalPlot(effect, colour, reach, margin);
    const range = effect.cs && writer(spec.model, effect).range(effect.cs);
    const why = effect.reason && h("span.note", effect.reason);
    const optional = (column) =>
      column.has(effect) ? column.cell(effect) : h("span.note", { title: effect.reason }, UNKNOWN);
    return h(
      "tr",
      h("th", { scope: "row" }, stacked(named(row.label), row.note)),
      h("td.number", stacked(effectValue(spec.model, effect, colour), range)),
      h("td.drawn", effect.cs || !why ? plot : why),
      columns.map((column) => h("td.number", { "data-label": column.title }, optional(column))),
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
    h("th.drawn", rows.some(({ effect }) => effect.cs) ? "No effect" : "Interval"),
    columns.map((column) => h("th.number", column.title)),
  );
  const groups = [...Map.groupBy(pages.take(rows), (row) => row.group).values()];
  return [h("table.effects", h("thead", head), groups.map(body)), pages.more(rows)];
}

const size = (n) => `n\u00a0=\u00a0${count(n)}`;

function notes(...parts) {
  const given = parts.flat().filter(Boolean);
  return given.length > 0 && given.map((part, index) => [index > 0 && " · ", part]);
}

const marks = (result, effect) => [
  crossesGuardrail(result, effect) && h("span.crossed", "guardrail crossed"),
  isStopped(result, effect.arm) && "stopped",
];

const isAverage = ({ term }) => term === "average";

export function effectsSection(state, pages) {
  const { spec, result } = state;
  const note = (effect) =>
    notes(
      marks(result, effect),
      termNote(spec, result, effect),
      effect.n > 0 && effect.n !== result.n && size(effect.n),
    );
  const many = result.effects.length > EFFECTS_AT_ONCE;
  const chosen = (effect) => many && effect.outcome === state.outcome;
  const shown = result.targeting.length ? result.effects.filter(isAverage) : result.effects; // the rest have their section
  const byOutcome = Map.groupBy([...result.averages, ...shown], ({ outcome }) => outcome);
  const rows = [...byOutcome.values()]
    .flat()
    .toSorted((a, b) => chosen(b) - chosen(a))
    .map((effect) => ({
      group: effect.outcome,
      heading: () => outcomeHeading(spec, result, effect),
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

function outcomeHeading(spec, result, effect) {
  const { name, role, direction, margin, numerator, denominator, quantile, window } = outcomeOf(spec, effect);
  const span = window ?? spec.window;
  const facts = [
    quantile && quantileName(quantile),
    result.verdict && role,
    result.verdict && directionText({ direction }),
    numerator && `${numerator} per ${denominator}`,
    margin && `margin ${margin}`,
    span && `window ${[span].flat().map(duration).join(" to ")}`,
  ];
  return [named(name), h("span.note", notes(facts))];
}

export function earlySection({ spec, result }, pages) {
  const row = (effect) => ({
    group: effect.outcome,
    heading: () => outcomeHeading(spec, result, effect),
    label: effectName(spec, effect),
    note: notes(marks(result, effect), `first ${duration(effect.early.horizon)}`, size(effect.early.n)),
    effect: earlyEffect(effect),
    colour: earlyTone(spec, result, effect),
  });
  const rows = result.effects.filter(({ early }) => early?.estimate != null).map(row);
  const note =
    "From the start of windows that have not ended. These can show harm. They are no reason to ship, since " +
    "an arm that only acts sooner looks better here.";
  return rows.length > 0 && [sectionHead("Early results", note), table({ spec, result }, "Arm", rows, pages)];
}

export function segmentsSection(state, pages) {
  const { spec, result, outcome } = state;
  const rows = result.segments.flatMap(({ column, level, n, effects }) =>
    effects
      .filter((effect) => effect.outcome === outcome)
      .map((effect) => ({
        group: JSON.stringify([column, effect.arm]),
        heading: () => [named(column), h("span.note", `${effectName(spec, effect)} on ${outcome}`)],
        label: level,
        note: size(n),
        effect,
      })),
  );
  const inGroups = [...Map.groupBy(rows, (row) => row.group).values()].flat();
  const note = "Leads to follow up: among many segments, one will often stand out by chance.";
  return [sectionHead("Segments", note, outcomeChooser(state)), table(state, "Segment", inGroups, pages)];
}
