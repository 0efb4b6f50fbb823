// One effect's path inside its confidence sequence, drawn by uPlot (a global, from vendor/).

import { h, named, patch } from "./dom.js";
import { declared, writer } from "./effects.js";
import { compact, count, moment } from "./format.js";
import { ratioTicks, tickLabels } from "./scales.js";

const FONT = "11px Inter, system-ui, sans-serif";
const CLOCK_LABELS = [
  [28 * 86_400, "{MMM} {YYYY}"],
  [86_400, "{D} {MMM}"],
  [60, "{HH}:{mm}"],
  [0, "{HH}:{mm}:{ss}"],
];

/**
 * `show` takes {title, model, effect, tone, path, history, byTime, range, reference}, where `reference`
 * is the unadjusted difference, if that is worth drawing.
 */
export function createChart() {
  const caption = h("figcaption");
  const frame = h("div.plot", { tabindex: 0, role: "img", onkeydown: step, onblur: () => point(null) });
  const element = h("figure.chart", caption, frame);
  const resizing = new ResizeObserver(() => plot?.setSize(size()));
  let shown, plot, colours;

  const size = () => ({ width: frame.clientWidth, height: frame.clientHeight });
  const positions = () => (shown.byTime ? shown.history.time : shown.history.n);

  function show(next) {
    shown = next;
    colours = palette(frame, shown.tone);
    const { estimate, lower, upper } = shown.path;
    const data = [positions(), upper, lower, estimate];
    if (plot) plot.setData(data);
    else {
      plot = new uPlot(options(), data, frame);
      resizing.observe(frame);
    }
    const { value, range } = writer(shown.model, shown.effect);
    const now = `${value(shown.effect.estimate)}, interval ${range(shown.effect.cs)}`;
    frame.setAttribute(
      "aria-label",
      `${shown.title}, up to ${count(shown.history.n.at(-1))} observations: ${now}`,
    );
    writeCaption();
  }

  function writeCaption() {
    const { title, effect, path, history } = shown;
    const index = plot.cursor.idx;
    const pointed = index != null && index < history.n.length;
    const cs = pointed && path.lower[index] != null ? [path.lower[index], path.upper[index]] : null;
    const at = pointed ? { estimate: path.estimate[index], cs } : effect;
    const { value, range } = writer(shown.model, at);
    const when =
      pointed && (shown.byTime ? moment(history.time[index]) : `${count(history.n[index])} observations`);
    patch(
      caption,
      h("span.title", { "data-title": title }, named(when ? `At ${when}` : title)),
      h(`strong.${shown.tone}`, value(at.estimate)),
      h("span.note", at.cs ? range(at.cs) : "no interval"),
    );
  }

  function point(index) {
    const left = index == null ? -10 : plot.valToPos(positions()[index], "x");
    plot.setCursor({ left, top: index == null ? -10 : 1 });
  }

  function step(event) {
    const last = positions().length - 1;
    const from = plot.cursor.idx ?? last;
    const stride = Math.ceil(last / 50);
    const to = { ArrowLeft: from - stride, ArrowRight: from + stride, Home: 0, End: last }[event.key];
    if (to === undefined) return;
    event.preventDefault();
    point(Math.min(Math.max(to, 0), last));
  }

  function options() {
    const axis = { font: FONT, stroke: () => colours.muted, ticks: { show: false }, gap: 6 };
    const edge = { stroke: () => colours.edge, width: 1, points: { show: false } };
    const inRatios = declared(shown.model).ratio != null;
    return {
      ...size(),
      padding: [8, 14, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { x: false, y: false }, points: { show: false } },
      scales: { x: { time: shown.byTime, range: horizontalRange }, y: { range: () => shown.range } },
      axes: [
        {
          ...axis,
          size: 26,
          space: 80,
          grid: { show: false },
          values: shown.byTime ? clockLabels : (_, ticks) => ticks.map((n) => (n % 1 ? "" : compact(n))),
        },
        {
          ...axis,
          space: 34,
          size: (_, labels) =>
            Math.max(44, 14 + 7 * Math.max(...(labels ?? [""]).map((text) => text.length))),
          grid: { stroke: () => colours.grid, width: 1 },
          values: (_, ticks) => tickLabels(ticks, inRatios),
          ...(inRatios && { splits: (_, __, low, high) => ratioTicks(low, high) }),
        },
      ],
      series: [{}, edge, edge, { stroke: () => colours.line, width: 2, points: { show: false } }],
      bands: [{ series: [1, 2], fill: () => colours.band }],
      hooks: {
        draw: [(drawn) => annotate(drawn, shown, colours)],
        setCursor: [() => plot && writeCaption()],
      },
    };
  }

  function horizontalRange(_, first, last) {
    if (!shown.byTime) return [0, Math.max(last ?? 0, 1)];
    return [Math.min(first, last - 5), last];
  }

  function destroy() {
    resizing.disconnect();
    plot?.destroy();
    element.remove();
  }

  return { element, show, destroy };
}

function clockLabels(plot, ticks, _axis, _space, step) {
  const days = plot.scales.x.max - plot.scales.x.min > 86_400 && step < 86_400;
  const write = uPlot.fmtDate((days ? "{WWW} " : "") + CLOCK_LABELS.find(([least]) => step >= least)[1]);
  return ticks.map((seconds) => (seconds % 1 ? "" : write(new Date(1000 * seconds))));
}

const palettes = new Map();

/** A canvas cannot read the style sheet's variables, so they are resolved through an element. */
function palette(element, tone) {
  const theme = `${document.documentElement.dataset.theme} ${matchMedia("(prefers-color-scheme: dark)").matches}`;
  const key = `${theme} ${tone}`;
  if (!palettes.has(key)) {
    const resolve = (colour) => {
      element.style.color = colour;
      return getComputedStyle(element).color;
    };
    const line = resolve(`var(--${tone})`);
    const faded = (opacity) => line.replace(")", `, ${opacity})`);
    const [muted, grid, warn, surface] = ["muted", "grid", "warn", "surface"].map((name) =>
      resolve(`var(--${name})`),
    );
    palettes.set(key, { line, band: faded(0.13), edge: faded(0.3), muted, grid, warn, surface });
  }
  return palettes.get(key);
}

/** Draws over the series: no effect, the unadjusted difference, refits, changes of split and the latest value. */
function annotate(plot, { history, path, byTime, reference }, colours) {
  const { ctx, bbox } = plot;
  const pixel = uPlot.pxRatio;
  const [right, bottom] = [bbox.left + bbox.width, bbox.top + bbox.height];
  const x = (value) => Math.round(plot.valToPos(value, "x", true));
  const y = (value) => Math.round(plot.valToPos(value, "y", true));
  const line = (colour, dashes, x0, y0, x1, y1, width = 1) => {
    Object.assign(ctx, { strokeStyle: colour, lineWidth: width * pixel });
    ctx.setLineDash(dashes.map((length) => length * pixel));
    ctx.beginPath();
    ctx.moveTo(x0 + 0.5, y0 + 0.5);
    ctx.lineTo(x1 + 0.5, y1 + 0.5);
    ctx.stroke();
  };
  const inView = (value) => value >= plot.scales.y.min && value <= plot.scales.y.max;
  ctx.save();
  if (inView(0)) line(colours.muted, [], bbox.left, y(0), right, y(0));
  if (reference != null) {
    line(colours.warn, [6, 4], bbox.left, y(reference), right, y(reference), 1.5);
    Object.assign(ctx, { font: FONT.replace("11", 11 * pixel), fillStyle: colours.warn });
    const above = reference > path.estimate.at(-1); // the label keeps to the side away from the estimate
    Object.assign(ctx, { textAlign: "right", textBaseline: above ? "bottom" : "top" });
    ctx.fillText("unadjusted, now", right - 8 * pixel, y(reference) + (above ? -3 : 5) * pixel);
  }
  for (const mark of history.marks) {
    const at = x(byTime ? mark.time : mark.n);
    if (!(at >= bbox.left && at <= right)) continue;
    if (mark.kind === "refit") line(colours.muted, [], at, bottom - 5 * pixel, at, bottom);
    else line(colours.muted, [3, 3], at, bbox.top, at, bottom);
  }
  const last = path.estimate.length - 1;
  if (path.estimate[last] != null) {
    const at = x(plot.data[0][last]);
    const alone = path.lower[last] != null && path.lower[last - 1] == null; // a band needs two points
    if (alone) line(colours.line, [], at, y(path.lower[last]), at, y(path.upper[last]), 2);
    ctx.beginPath();
    ctx.arc(at + 0.5, y(path.estimate[last]), 3.5 * pixel, 0, 2 * Math.PI);
    ctx.fillStyle = colours.line;
    ctx.fill();
  }
  ctx.restore();
}
