// The section of charts: one for each effect, an outcome at a time when there are many.

import { createChart } from "./chart.js";
import { chooser, h, pager, patch, sectionHead } from "./dom.js";
import {
  declared,
  effectKey,
  effectTitle,
  isBaseline,
  isFifth,
  isRandomised,
  splitText,
  termNote,
  tone,
} from "./effects.js";
import { confidence, count, moment } from "./format.js";
import { verticalRange } from "./scales.js";

const CHARTS_AT_ONCE = 6;
const FIRST_CHARTS = 12;
const AXES = { n: "Observations", time: "Time" };

export const chartsEveryOutcome = (result) => result.effects.length <= CHARTS_AT_ONCE;

export function outcomeChooser({ spec, outcome, chooseOutcome }) {
  const options = spec.outcomes.map(({ name }) => [name, name]);
  return options.length > 1 && chooser("Outcome", options, outcome, chooseOutcome);
}

export function createTimeline(redraw) {
  const [head, grid, foot] = [h("div"), h("div.charts"), h("div")];
  const element = h("section.card.timeline", head, grid, foot);
  const pages = pager(FIRST_CHARTS, redraw);
  const charts = new Map();
  let axis = "n";

  function chooseAxis(chosen) {
    axis = chosen;
    redraw();
  }

  function show(state) {
    const { spec, result, history, outcome } = state;
    const everyOutcome = chartsEveryOutcome(result);
    const isCharted = (effect) =>
      result.targeting.length ? !isFifth(effect) : !(result.averages.length && isBaseline(spec, effect));
    const effects = result.effects
      .filter((effect) => everyOutcome || effect.outcome === outcome)
      .filter(isCharted);
    const timed = history.time.every((time) => time != null) && history.time.at(-1) - history.time[0] >= 2;
    const { ratio } = declared(spec.model);
    const scale = ratio ? `${ratio}s, on a log scale.` : "";
    const holds = result.status === "ready" && effects.some(({ cs }) => cs);
    const promise = holds ? `The ${confidence(spec)} band holds however often you look. ` : "";
    const leadingArm = result.headline.effect?.arm;
    const leads = (effect) => effects.length > FIRST_CHARTS && effect.arm === leadingArm;
    effects.sort((a, b) => leads(b) - leads(a)); // that arm is never behind "more"
    patch(
      head,
      sectionHead(
        "Effect over time",
        promise + scale,
        !everyOutcome && outcomeChooser(state),
        timed && chooser("Horizontal axis", Object.entries(AXES), axis, chooseAxis),
      ),
    );
    showCharts(state, pages.take(effects), timed && axis === "time");
    patch(foot, pages.more(effects), legend(history), ramp(state));
  }

  function showCharts({ spec, result, history }, effects, byTime) {
    const paths = new Map(history.effects.map((path) => [effectKey(path), path]));
    const blank = history.n.map(() => null);
    const pathOf = (effect) =>
      afterWarmUp(paths.get(effectKey(effect)) ?? { estimate: blank, lower: blank, upper: blank });
    const keys = effects.map((effect) => `${effectKey(effect)} ${byTime}`);
    if ([...charts.keys()].join() !== keys.join()) {
      destroy();
      for (const key of keys) charts.set(key, createChart());
      const inPairs = effects.filter(({ outcome }) => outcome === effects[0].outcome).length === 2;
      grid.dataset.columns = inPairs ? 2 : ({ 1: 1, 2: 2, 4: 2 }[keys.length] ?? 3);
      grid.append(...[...charts.values()].map((chart) => chart.element));
    }
    const ranges = new Map(); // arms share an axis, so that they can be compared by eye
    effects.forEach((effect, index) => {
      const confounded = !isRandomised(spec) && spec.covariates.length;
      const peers = effects.filter(({ outcome, term }) => outcome === effect.outcome && term === effect.term);
      const reference = confounded && peers.length === 1 ? effect.unadjusted : null;
      if (!ranges.has(peers[0])) ranges.set(peers[0], verticalRange(peers.map(pathOf), history.n, reference));
      charts.get(keys[index]).show({
        title: [effectTitle(spec, effect), termNote(spec, result, effect)].filter(Boolean).join(", "),
        model: spec.model,
        tone: tone(spec, result, effect),
        path: pathOf(effect),
        range: ranges.get(peers[0]),
        effect,
        history,
        byTime,
        reference,
      });
    });
  }

  function destroy() {
    for (const chart of charts.values()) chart.destroy();
    charts.clear();
  }

  return { element, show, destroy };
}

/** The estimates from before the first interval are noise, and a line from them would suggest a trend. */
function afterWarmUp(path) {
  const first = path.lower.findIndex((bound) => bound != null);
  return { ...path, estimate: path.estimate.map((value, index) => (index < first ? null : value)) };
}

const isChange = (mark) => mark.kind === "allocation";

function legend({ marks }) {
  const entry = (shape, text) => h("li", h(`span.swatch.${shape}`), h("span", text));
  return h(
    "ul.legend",
    entry("path", "Estimate"),
    entry("band", "Confidence sequence"),
    !marks.every(isChange) && entry("refit", "Refit"),
    marks.some(isChange) && entry("change", "New split"),
  );
}

/** Each split that the stream has had. */
function ramp({ spec, history }) {
  const changes = history.marks.filter(isChange);
  const step = (when, allocation) => {
    const shares = spec.arms.map((arm) => [arm, allocation[arm] ?? 0]);
    return h("li", h("span", splitText(spec, shares)), h("span.note", when));
  };
  // With a time column, a split applies from its time, which may be still to come.
  const since = ({ n, time }) =>
    spec.time && time != null ? `from ${moment(time)}` : `from observation ${count(n)} on`;
  return (
    changes.length > 0 &&
    h(
      "ol.ramp",
      { "aria-label": "The split over time" },
      spec.allocation && step("at the start", spec.allocation),
      changes.map((mark) => step(since(mark), mark.allocation)),
    )
  );
}
