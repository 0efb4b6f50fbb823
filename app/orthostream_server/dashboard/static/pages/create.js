// The page that creates a stream: from files, from a source, or for events still to come.

import { h, patch } from "../view/dom.js";
import { bytes, inOrder } from "../view/format.js";
import { read, Refusal, sourcePath, streamLink, streamPath, write } from "./api.js";
import { createDraft } from "./draft.js";
import { checkSize, dropZone, fileNames, postFiles, sendCommand, totalSize } from "./files.js";
import {
  asName,
  attempt,
  checkedName,
  errorPlace,
  field,
  menu,
  Mistake,
  showIf,
  submitting,
} from "./forms.js";
import { openMetricDialog } from "./metric.js";
import { fileReview, sourceReview } from "./review.js";
import { upload } from "./uploads.js";

const taken = (name) => new Mistake(`That name is taken: “${name}” exists already. Choose another.`);

/** Creates a stream or a source. One that exists with the same spec gets a 200, and must not be added to. */
export async function createAnew(path, name, spec) {
  const response = await write(path, "PUT", spec).catch((error) => {
    throw error.status === 409 && error.message.includes(" exists ") ? taken(name) : error;
  });
  if (response.status !== 201) throw taken(name);
}

/** `query` may name a `source` and its `experiment`. */
export async function createPage(main, signal, query) {
  document.title = "New stream · Orthostream";
  const { sources } = await read("v1/sources", signal).catch((error) => {
    if (error.status === 401) throw error;
    return { sources: [] }; // the form can do without them, and reports any lasting trouble when it is sent
  });
  if (signal.aborted) return;
  const [failure, fileFailure] = [errorPlace(), errorPlace()];
  const draft = createDraft(() => openMetricDialog(source, takeMetric));
  const [review, submit] = [h("section.review", { tabindex: -1 }), h("button.primary")];
  const zone = dropZone("Start from a file", takeFiles, signal);
  const sheet = h("input", { onchange: () => takeFiles(files) });
  const sheetField = field("sheet", "Sheet", "Needed only if the workbook has several tables.", sheet);
  const origin = menu([["", "No source"], ...sources.map(({ name }) => [name, name])], query.get("source"));
  const originField = field(
    "source",
    "Or read a source",
    null,
    Object.assign(origin, { onchange: takeSource }),
  );
  const isOver = h("input", { type: "checkbox" });
  const closing = h("label.tick", isOver, "These are all the events: close the test once they are in");
  const form = h(
    "form.card.form",
    { onsubmit: submitting(failure, proceed) },
    zone,
    fileFailure,
    sheetField,
    originField,
    draft.element,
    review,
    closing,
    failure,
    h("div.controls", submit, h("a.button", { href: "#/" }, "Cancel")),
  );
  let [files, columnsOf, source, checked, turns] = [[], new Map(), null, null, 0];
  showIf(false, sheetField);
  showIf(sources.length > 0, originField);
  main.append(h("div.narrow", h("header.page-head", h("h1", "New stream")), form));
  draft.element.addEventListener("input", forgetCheck);
  takeSource();

  const choices = () => (sheet.value && !sheet.disabled ? { sheet: sheet.value } : {});

  function forgetCheck() {
    checked = null;
    patch(review, source && draft.experiment() && sourceReview(source, draft.experiment()));
    closing.hidden = true;
    submit.textContent = files.length ? `Check the file${files.length > 1 ? "s" : ""}` : "Create stream";
  }

  function showFiles(chosen) {
    files = chosen;
    zone.fill(fileNames(files), bytes(totalSize(files)));
  }

  function takeSource() {
    source = sources.find(({ name }) => name === origin.value);
    if (source) showFiles([]);
    const experiment = source && (query.get("experiment") ?? "");
    draft.show({ source, experiment, name: experiment && asName(experiment) });
    forgetCheck();
  }

  async function takeMetric(metric) {
    Object.assign(source, await read(sourcePath(source.name), signal));
    draft.addOutcome(metric);
  }

  function takeFiles(chosen) {
    showFiles([]);
    showIf(
      chosen.some(({ name }) => /\.(xls[xmb]?|ods)$/i.test(name)),
      sheetField,
    );
    origin.value = "";
    takeSource();
    const turn = (turns += 1);
    return attempt(fileFailure, async () => {
      try {
        await readColumns(chosen, () => turn === turns);
      } catch (error) {
        if (turn === turns) throw error; // otherwise other files, or another sheet, have been chosen since
      }
    });
  }

  async function readColumns(chosen, isCurrent) {
    await checkSize(
      chosen,
      `You can create the stream with no file. ${sendCommand(chosen[0], "--stream NAME")}`,
    );
    if (!isCurrent()) return;
    showFiles(chosen);
    forgetCheck();
    const found = [];
    for (const file of chosen) found.push(await preview("columns", [file]));
    if (!isCurrent() || source) return;
    columnsOf = new Map(chosen.map((file, at) => [file, found[at].columns.map(({ name }) => name)]));
    draft.show({ columns: merged(found), name: asName(chosen[0].name.split(".")[0]) });
    forgetCheck();
  }

  async function preview(what, some, more) {
    try {
      return await (await postFiles(`v1/previews/${what}`, some, { ...choices(), ...more })).json();
    } catch (error) {
      if (error instanceof Refusal && some.length === 1) error.message = `${some[0].name}: ${error.message}`;
      throw error;
    }
  }

  /** The first file completes the spec, so it must be one that has the treatment. */
  async function check(name, fields) {
    const exists = await read(streamPath(name), signal).catch(() => null);
    if (exists) throw taken(name);
    const hasTreatment = (file) => columnsOf.get(file)?.includes([fields.treatment].flat()[0]) ?? false;
    files.sort((a, b) => hasTreatment(b) - hasTreatment(a) || inOrder(a.name, b.name));
    const found = await preview("stream", files, { spec: JSON.stringify(fields) });
    if (JSON.stringify(fields) !== JSON.stringify(draft.read())) return; // edited in the meantime
    checked = found.spec;
    patch(review, fileReview(fileNames(files), found));
    closing.hidden = false;
    const doubtful = found.problems.some(({ serious }) => serious);
    submit.textContent = doubtful ? "Create and send anyway" : "Create and send";
    review.focus();
  }

  async function proceed() {
    const [name, fields] = [checkedName(draft.name()), draft.read()];
    if (files.length && !checked) return check(name, fields);
    await createAnew(streamPath(name), name, checked ?? fields);
    location.hash = streamLink(name);
    upload("stream", name, files, { together: true, choices: choices(), thenClose: isOver.checked });
  }
}

/** The columns of several files, with each one's levels put together. */
function merged(found) {
  const groups = Map.groupBy(
    found.flatMap(({ columns }) => columns),
    ({ name }) => name,
  );
  return [...groups.values()].map((same) => ({
    ...same[0],
    is_user: same.some(({ is_user }) => is_user),
    levels: same.every(({ levels }) => levels)
      ? Object.assign({}, ...same.map(({ levels }) => levels))
      : null,
  }));
}
