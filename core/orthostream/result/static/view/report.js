// The entry point of a report, whose data is in the file itself.

import { h } from "./dom.js";
import { moment } from "./format.js";
import { extend } from "./history.js";
import { subtitle } from "./summary.js";
import { createView } from "./view.js";

const { name, at, ...data } = JSON.parse(document.getElementById("data").textContent);
const view = createView();
const origin = at == null ? "Orthostream report" : `Orthostream report of ${moment(at)}`;
const title = h("div", h("h1", name), h("p.note", `${subtitle(data.spec)} · ${origin}`));
document.querySelector("main").append(h("header.page-head", title), view.element);
if (data.history.n.length) extend(data.history, data.result, null, null);
view.show(data);
