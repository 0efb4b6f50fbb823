// The questions that say where a source's events keep the user, the time, the experiment and so on.

import { h } from "../view/dom.js";
import { field, joinNames, splitNames } from "./forms.js";

// Each field's label and hint, and its value in Segment's convention, which is the default.
const GENERAL = {
  unit: ["User ids", "The fields that name the user, the most lasting first.", "userId, anonymousId"],
  time: ["Time", "The field that says when it happened.", "timestamp"],
  event: ["Event name", "The field that says what happened.", "event"],
  event_id: ["Event id", "The field to drop repeats by, if there is one.", "messageId"],
};
const EXPOSURE = {
  event: ["The exposure event", "The name of the event that enrols a user in a test.", "Experiment Viewed"],
  experiment: ["Its experiment", "The field of that event that names the test.", "properties.experiment_id"],
  arm: ["Its arm", "The field of that event that names the arm.", "properties.variation_id"],
};

function createGroup(questions, values) {
  const parts = Object.entries(questions).map(([key, [label, hint, placeholder]]) => {
    const control = h("input", { placeholder, value: values[key] });
    return { key, control, element: field(key, label, hint, control) };
  });
  const answers = () => parts.map(({ key, control }) => [key, control.value.trim()]);
  return {
    elements: parts.map(({ element }) => element),
    read: () => Object.fromEntries(answers().filter(([, text]) => text)),
  };
}

/** `spec` is that of a source to edit. `read` leaves out what is empty. */
export function createConvention(spec = {}) {
  const general = createGroup(GENERAL, { ...spec, unit: spec.unit && joinNames(spec.unit) });
  const exposure = createGroup(EXPOSURE, spec.exposure ?? {});
  return {
    element: h("div.halves", general.elements, exposure.elements),
    read() {
      const { unit, ...fields } = general.read();
      return { ...fields, unit: unit && splitNames(unit), exposure: exposure.read() };
    },
  };
}
