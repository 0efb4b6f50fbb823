// Numbers as people read them. What is unknown is a dash, never a zero.

export const UNKNOWN = "–";

const formats = new Map();

function fixed(value, decimals) {
  if (!formats.has(decimals)) {
    const digits = { minimumFractionDigits: decimals, maximumFractionDigits: decimals };
    formats.set(decimals, new Intl.NumberFormat("en-US", digits));
  }
  return formats.get(decimals).format(value);
}

/** `value` to the second significant digit of `resolution`, so that no digit shown is mere noise. */
export function number(value, resolution = Math.abs(value) / 10) {
  if (value == null) return UNKNOWN;
  const size = Math.abs(value);
  const decimals = resolution > 0 ? Math.max(0, 1 - Math.floor(Math.log10(resolution))) : 0;
  const extreme = (size >= 1e12 && size < Infinity) || (size > 0 && size < 1e-5 && decimals > 7);
  const text = extreme ? size.toExponential(2).replace("-", "−") : fixed(size, Math.min(decimals, 8));
  return value < 0 && /[1-9∞]/.test(text) ? `−${text}` : text;
}

export function signed(value, resolution) {
  const text = number(value, resolution);
  return value > 0 && /[1-9]/.test(text) ? `+${text}` : text;
}

export const count = (value) => (value == null ? UNKNOWN : fixed(value, 0));

export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

export const inWords = (code) => code[0].toUpperCase() + code.slice(1).replaceAll("_", " ");

const compactFormat = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 4 });
export const compact = (value) => compactFormat.format(value).replace("-", "−");

export const percent = (share, decimals = 0) =>
  share == null ? UNKNOWN : `${number(100 * share, 10 ** (1 - decimals))}%`;

/** To one place, or as many more as its interval's width, or else its own size, calls for. */
export function liftText(lift, interval) {
  const detail = 100 * (interval ? (interval[1] - interval[0]) / 2 : Math.abs(lift));
  return `${signed(100 * lift, Math.min(detail || 1, Math.abs(lift) < 1 ? 1 : 10))}%`;
}

export const quantileName = (quantile) =>
  quantile === 0.5 ? "median" : `p${Number((100 * quantile).toPrecision(10))}`;

export const confidence = (spec) => `${Number((100 * (1 - spec.alpha)).toPrecision(10))}%`;

export function pValue(p) {
  if (p == null) return UNKNOWN;
  return p < 0.001 ? "< 0.001" : fixed(p, p < 0.1 ? 3 : 2);
}

export function duration(seconds) {
  if (seconds < 59.5) return `${Math.round(seconds)} s`;
  if (seconds < 3570) return `${Math.round(seconds / 60)} min`;
  if (seconds < 172_800) return `${Math.round(seconds / 3600)} h`;
  return `${count(seconds / 86_400)} days`;
}

export function ago(seconds) {
  if (seconds == null) return UNKNOWN;
  return seconds < 3 ? "just now" : `${duration(seconds)} ago`;
}

export function rate(perSecond) {
  if (!perSecond || perSecond < 1 / 120) return "0/s";
  return perSecond < 1 ? `${count(60 * perSecond)}/min` : `${count(perSecond)}/s`;
}

export function bytes(size) {
  const power = Math.min(Math.floor(Math.log10(Math.max(size, 1)) / 3), 4);
  return `${Number((size / 1000 ** power).toPrecision(3))} ${["bytes", "kB", "MB", "GB", "TB"][power]}`;
}

export const inOrder = new Intl.Collator("en", { numeric: true }).compare;

const momentFormat = new Intl.DateTimeFormat("en-GB", { dateStyle: "medium", timeStyle: "long" });
export const moment = (seconds) => momentFormat.format(1000 * seconds);
