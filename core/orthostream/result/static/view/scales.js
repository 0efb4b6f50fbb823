// The vertical range and ticks of a chart.

import { compact, number } from "./format.js";

/**
 * A range for paths that share an axis. The first intervals can be a thousand times wider than the last, so
 * the first fifth of the stream may run off the chart. No effect is in view unless it would flatten the band.
 */
export function verticalRange(paths, counts, reference) {
  const values = paths.flatMap((path) => settledValues(path, counts));
  if (!values.length) return [-1, 1];
  let [low, high] = [Math.min(...values), Math.max(...values)];
  const reach = 12 * (high - low || Infinity);
  if (low < reach && high > -reach) [low, high] = [Math.min(low, 0), Math.max(high, 0)];
  if (reference != null) [low, high] = [Math.min(low, reference), Math.max(high, reference)];
  const span = high - low || 1;
  const step = 10 ** Math.floor(Math.log10(span)) / 4; // moving in steps keeps the axis still between events
  return [Math.floor((low - span / 10) / step) * step, Math.ceil((high + span / 10) / step) * step];
}

function settledValues({ estimate, lower, upper }, counts) {
  const last = estimate.findLastIndex((value) => value != null);
  if (last < 0) return [];
  const first = counts.findIndex((n) => n >= counts[last] / 5);
  const later = (series) => series.slice(first, last + 1).filter((value) => value != null);
  if (lower[last] == null) return later(estimate);
  const limit = 2.5 * (upper[last] - lower[last]);
  const within = (bound) => Math.min(Math.max(bound, estimate[last] - limit), estimate[last] + limit);
  return [...later(estimate), ...later(lower).map(within), ...later(upper).map(within)];
}

/** Round ratios between e^low and e^high, as their logarithms. */
export function ratioTicks(low, high) {
  if (high - low < 1.2) {
    const [first, last] = [Math.exp(low), Math.exp(high)];
    const step = roundStep((last - first) / 5);
    return multiples(step, first, last).map(Math.log);
  }
  const base = high - low < 5 ? Math.LN2 : Math.LN10;
  return multiples(base * Math.ceil((high - low) / base / 6), low, high);
}

function roundStep(rough) {
  const power = 10 ** Math.floor(Math.log10(rough));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
}

function multiples(step, low, high) {
  const first = Math.ceil(low / step);
  const length = Math.floor(high / step) - first + 1;
  return Array.from({ length: length < 20 ? length : 0 }, (_, index) => (first + index) * step);
}

export function tickLabels(ticks, inRatios) {
  if (inRatios) return ticks.map((tick) => `×${Number(Math.exp(tick).toPrecision(8))}`);
  const step = Number((ticks[1] - ticks[0]).toPrecision(3));
  const large = step >= 1000 && step < 1e12 && Math.abs(ticks[0]) < 100 * step;
  const quarters = step.toExponential().startsWith("2.5"); // which need one more digit
  return ticks.map((tick) =>
    tick === 0 ? "0" : large ? compact(tick) : number(tick, quarters ? step : 10 * step),
  );
}
