// The entry point: chooses the page from the address, and handles the key and the theme.

import { h, icon } from "../view/dom.js";
import { needsKey, Refusal, savedKey, saveKey } from "./api.js";
import { createPage } from "./create.js";
import { listPage } from "./list.js";
import { sourcePage } from "./source.js";
import { newSourcePage, sourcesPage } from "./sources.js";
import { streamPage } from "./stream.js";

const THEME = "orthostream.theme";
const main = document.querySelector("main");
const keyButton = h("button.quiet", { onclick: () => open(keyPage) }, icon("key"), "Key");
let leaving = new AbortController();

async function open(page) {
  leaving.abort();
  leaving = new AbortController();
  main.replaceChildren();
  keyButton.hidden = !savedKey();
  const { signal } = leaving;
  try {
    await page(signal);
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;
    if (!signal.aborted) open(() => (needsKey(error) ? keyPage(signal, error) : refusedPage(error)));
  }
}

function route() {
  const [, path, search] = location.hash.match(/^([^?]*)\??(.*)$/);
  const [, section, encoded] = path.split("/");
  const name = encoded && new URLSearchParams(`name=${encoded}`).get("name"); // unlike decodeURIComponent, never throws
  const pages = name
    ? { streams: streamPage, sources: sourcePage }
    : { new: createPage, sources: sourcesPage, "new-source": newSourcePage };
  const page = Object.hasOwn(pages, section) ? pages[section] : listPage;
  open((signal) => page(main, signal, name && page !== listPage ? name : new URLSearchParams(search)));
}

function keyPage(_signal, refusal) {
  const key = h("input", {
    type: "password",
    id: "key",
    required: true,
    pattern: "\\s*[!-~]+\\s*",
    autocomplete: "off",
  });
  const remember = h("input", { type: "checkbox" });
  const use = (value) => {
    saveKey(value, remember.checked);
    route();
  };
  const onsubmit = (event) => {
    event.preventDefault();
    use(key.value.trim());
  };
  const forget =
    savedKey() && h("button", { type: "button", onclick: () => use(null) }, "Forget the saved key");
  document.title = "Key needed · Orthostream";
  main.append(
    h(
      "form.card.form.gate",
      { onsubmit },
      h("h1", refusal ? "This server needs a key" : "Use another key"),
      h(
        "p",
        "A read key shows the streams. The one in ORTHOSTREAM_API_KEY can also create them and send events.",
      ),
      h("div.field", h("label", { for: "key" }, "API key"), key),
      h("label.tick", remember, "Remember it on this device"),
      h(
        "p.error",
        { role: "alert" },
        refusal &&
          savedKey() &&
          `That key was refused: it is ${refusal.status === 401 ? "not one of this server's" : "not allowed to read this"}.`,
      ),
      h("div.controls", h("button.primary", "Continue"), forget),
    ),
  );
  key.focus();
}

function refusedPage(refusal) {
  const [title, why] =
    refusal.status === 404
      ? [
          `No such ${location.hash.startsWith("#/sources") ? "source" : "stream"}`,
          "It has been deleted, or was never created.",
        ]
      : ["This page cannot be shown", refusal.message];
  document.title = `${title} · Orthostream`;
  main.append(h("div.card.empty", h("h1", title), h("p", why), h("a.button", { href: "#/" }, "All streams")));
}

/** Switches to the other theme. Choosing the system's own goes back to following the system. */
function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (localStorage.getItem(THEME) || system) === "dark" ? "light" : "dark";
  localStorage.setItem(THEME, next === system ? "" : next);
  applyTheme();
}

function applyTheme() {
  document.documentElement.dataset.theme = localStorage.getItem(THEME) ?? "";
  dispatchEvent(new Event("themechange"));
}

const themeButton = h(
  "button.quiet",
  { onclick: switchTheme, "aria-label": "Switch between light and dark" },
  icon("theme"),
);
document.querySelector(".tools").append(keyButton, themeButton);
addEventListener("hashchange", () => {
  route();
  scrollTo(0, 0);
  main.focus({ preventScroll: true });
});
applyTheme();
route();
