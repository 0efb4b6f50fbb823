// Keeps a page connected, and says so when it is not.

import { badge, h, patch } from "../view/dom.js";
import { moment } from "../view/format.js";
import { pause, Refusal } from "./api.js";

const LONGEST_WAIT = 5; // seconds

function showConnection(state, banner) {
  document.body.dataset.connection = state;
  const indicator = { live: h("span.live", "Live"), lost: badge("warn", "warning", "Disconnected") };
  patch(document.getElementById("connection"), indicator[state]);
  patch(document.getElementById("banner"), banner && h("p.banner", banner));
}

/**
 * Runs `attempt` again and again until `signal` aborts; it calls its argument whenever it has fresh data.
 * A refusal that waiting will not mend is thrown.
 */
export async function stayConnected(signal, attempt) {
  let failures = 0;
  let lastHeard = null;
  const heard = () => {
    failures = 0;
    lastHeard = Date.now() / 1000;
    showConnection("live");
  };
  signal.addEventListener("abort", () => showConnection("idle"));
  while (!signal.aborted) {
    try {
      await attempt(heard);
    } catch (error) {
      if (signal.aborted) return;
      if (error instanceof Refusal && error.status < 500 && error.status !== 429) throw error;
      failures += 1;
      const cause =
        error instanceof Refusal
          ? `The server cannot answer: ${error.message}`
          : "The server is out of reach";
      const since = lastHeard ? ` What you see is from ${moment(lastHeard)}.` : "";
      showConnection("lost", `${cause.replace(/\.?$/, ".")}${since} Trying again…`);
    }
    await pause(Math.min(0.25 * 2 ** failures, LONGEST_WAIT), signal, "online");
  }
}
