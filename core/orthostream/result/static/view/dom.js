// Builds and patches the page. Strings only ever become text nodes, so users' labels are never markup.

const SVG_TAGS = new Set(["svg", "line", "rect", "circle", "path"]);
const HANDLERS = ["onclick", "onchange", "oninput"];

/** An element from a tag such as "td.number.muted", optional attributes, and children. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value == null || value === false) continue;
    if (name === "class") classes.push(value);
    else if (name.startsWith("on")) element[name] = value;
    else element.setAttribute(name, value === true ? "" : value);
  }
  if (classes.length) element.setAttribute("class", classes.join(" "));
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

/** Make `parent` hold `children`, touching only what differs: focus, selection and scrolling survive. */
export function patch(parent, ...children) {
  const fresh = [...h("div", ...children).childNodes];
  patchChildren(parent, fresh);
}

function patchChildren(parent, fresh) {
  const current = [...parent.childNodes];
  fresh.forEach((node, index) => {
    const old = current[index];
    if (!old) parent.append(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (!old.isEqualNode(node) || holdsControls(node)) patchNode(old, node);
  });
  for (const extra of current.slice(fresh.length)) extra.remove();
}

/** Markup that is equal can still differ in its handlers, or in what a menu has selected. */
const holdsControls = (node) => node.onclick || node.onchange || node.querySelector?.("button, select");

function patchNode(old, node) {
  if (node.nodeType === Node.TEXT_NODE) {
    old.data = node.data;
    return;
  }
  const selected = node.nodeName === "SELECT" ? node.value : null;
  if (old === document.activeElement && old.tabIndex < 0) node.tabIndex = -1; // or it would lose the focus
  for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of node.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  for (const handler of HANDLERS) old[handler] = node[handler];
  patchChildren(old, [...node.childNodes]);
  if (selected != null && old.value !== selected) old.value = selected;
}

/** A user's label inside our sentence, isolated so that its writing direction cannot reorder the rest. */
export const named = (text) => h("bdi", text);

const RIGHT_TO_LEFT = /[\u0590-\u08ff\ufb1d-\ufeff\p{Bidi_Control}]/u;

/** The same for a sentence that the server has put together from `labels`. */
export function isolated(sentence, labels) {
  const label = labels.find((text) => RIGHT_TO_LEFT.test(text) && sentence.includes(text));
  if (!label) return sentence;
  return sentence.split(label).map((part, index) => [index > 0 && named(label), isolated(part, labels)]);
}

const ICONS = {
  check: "M3.5 8.5l3 3 6-7",
  cross: "M4 4l8 8M12 4l-8 8",
  level: "M3.5 6h9M3.5 10h9",
  clock: "M8 1.75a6.25 6.25 0 100 12.5 6.25 6.25 0 000-12.5M8 4.75V8l2.25 1.5",
  warning: "M8 2L1.5 13.5h13zM8 6.5v3M8 11.5v.1",
  effect: "M2 5v6M14 5v6M2 8h12M8 6.5a1.5 1.5 0 100 3 1.5 1.5 0 000-3",
  up: "M8 13V3M4 7l4-4 4 4",
  down: "M8 3v10M4 9l4 4 4-4",
  upload: "M8 10.5v-8M5 5.5l3-3 3 3M2.5 10.5v3h11v-3",
  key: "M5 8a3 3 0 100 6 3 3 0 000-6M7.2 8.8L13.5 2.5M11.5 4.5l2 2",
  lock: "M3.5 7.5h9v6h-9zM5.5 7.5V5a2.5 2.5 0 015 0v2.5",
  theme: "M13.5 9.6A5.8 5.8 0 116.4 2.5a5 5 0 007.1 7.1z",
};

export const icon = (name) =>
  h("svg.icon", { viewBox: "0 0 16 16", "aria-hidden": "true" }, h("path", { d: ICONS[name] }));

/** A state in words and a shape as well as a colour. `tone` is good, bad, warn, info or plain. */
export const badge = (tone, shape, text) => h(`span.badge.${tone}`, icon(shape), text);

export const sectionHead = (title, note, ...controls) =>
  h("header.section-head", h("div", h("h2", title), note && h("p.note", note)), h("div.controls", controls));

/** A few exclusive choices as buttons, or many as a menu. `options` holds [value, label] pairs. */
export function chooser(label, options, chosen, choose) {
  if (options.length <= 4 && options.every(([, text]) => text.length <= 16)) {
    const button = ([value, text]) =>
      h(
        "button",
        { type: "button", "aria-pressed": String(value === chosen), onclick: () => choose(value) },
        text,
      );
    return h("div.switch", { role: "group", "aria-label": label }, options.map(button));
  }
  const option = ([value, text]) => h("option", { value, selected: value === chosen }, text);
  return h(
    "select",
    { "aria-label": label, onchange: (event) => choose(event.target.value) },
    options.map(option),
  );
}

const PAGED = "tbody tr:not(.group), .chart, .distribution";

/** Shows a long list `step` items at a time. The focus moves on to the first of the new ones. */
export function pager(step, redraw) {
  let limit = step;
  const extend = (event) => {
    const section = event.target.closest("section");
    const shown = section.querySelectorAll(PAGED).length;
    limit += Math.max(step, limit);
    redraw();
    Object.assign(section.querySelectorAll(PAGED)[shown], { tabIndex: -1 }).focus();
  };
  return {
    take: (items) => items.slice(0, limit),
    more: (items) =>
      items.length > limit &&
      h(
        "button.more",
        { onclick: extend },
        `Show more (${limit} of ${items.length.toLocaleString("en-US")} shown)`,
      ),
  };
}
