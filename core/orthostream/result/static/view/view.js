// A stream from top to bottom. The live page and the report both show this.

import { h, pager, patch } from "./dom.js";
import { isDoubtful } from "./effects.js";
import { createHealth } from "./health.js";
import { earlySection, EFFECTS_AT_ONCE, effectsSection, segmentsSection } from "./intervals.js";
import { summary } from "./summary.js";
import { targetingSection } from "./targeting.js";
import { chartsEveryOutcome, createTimeline } from "./timeline.js";

/** Until the user chooses, the outcome that calls for action is shown, or else the first goal. */
function selectedOutcome({ outcomes }, { headline }, chosen) {
  const wanted = [chosen, headline.attention && headline.effect?.outcome];
  const found = wanted.map((one) => outcomes.find(({ name }) => name === one)).find(Boolean);
  return (found ?? outcomes.find(({ role }) => role === "goal") ?? outcomes[0]).name;
}

/** The outcome whose history the charts need, or null for all. */
export const chartedOutcome = (spec, result, chosen) =>
  chartsEveryOutcome(result) ? null : selectedOutcome(spec, result, chosen);

/**
 * `show` takes {spec, result, history, diagnostics, activity}, the last only while live. `onOutcome` is
 * told when the charts need another outcome's history.
 */
export function createView(onOutcome = () => {}) {
  const [top, health] = [h("section"), h("section")];
  const [effects, targeting, early, segments] = ["", ".targeting", ".early", ""].map((kind) =>
    h(`section.card${kind}`),
  );
  const timeline = createTimeline(redraw);
  const element = h("div.view", top, timeline.element, effects, targeting, early, segments, health);
  const effectPages = pager(EFFECTS_AT_ONCE, redraw);
  const [targetingPages, earlyPages, segmentPages] = [21, 20, 20].map((step) => pager(step, redraw));
  const healthSection = createHealth(redraw);
  const listening = new AbortController();
  let data, chosen;

  function chooseOutcome(outcome) {
    chosen = outcome;
    onOutcome();
    redraw();
  }

  function redraw() {
    if (!data) return;
    const { spec, result, diagnostics } = data;
    const state = { ...data, outcome: selectedOutcome(spec, result, chosen), chooseOutcome };
    const estimated = result.effects.some((effect) => effect.estimate != null);
    const fill = (section, content) => {
      section.hidden = !content;
      patch(section, content);
    };
    element.classList.toggle("doubtful", isDoubtful(result));
    element.classList.toggle("outdated", result.headline.standing === "rebuilding");
    patch(top, summary(state));
    timeline.element.hidden = !estimated || !data.history.n.length;
    if (!timeline.element.hidden) timeline.show(state);
    fill(effects, estimated && effectsSection(state, effectPages));
    fill(targeting, estimated && targetingSection(state, targetingPages));
    fill(early, earlySection(state, earlyPages));
    fill(segments, estimated && result.segments.length > 0 && segmentsSection(state, segmentPages));
    fill(health, diagnostics && result.n + result.pending + result.skipped > 0 && healthSection(state));
  }

  // The charts are canvases, which a change of theme does not repaint by itself.
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw, { signal: listening.signal });
  addEventListener("themechange", redraw, { signal: listening.signal });

  return {
    element,
    chosenOutcome: () => chosen,
    show(next) {
      data = next;
      redraw();
    },
    destroy() {
      listening.abort();
      timeline.destroy();
    },
  };
}
