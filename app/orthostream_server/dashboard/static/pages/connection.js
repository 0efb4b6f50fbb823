// Keeps a page connected, and says so when it is not.

import { badge, h, patch } from "../view/dom.js";
import { moment } from "../view/format.js";
import { pause, Refusal } from "./api.js";

// In seconds. A page in sight asks something of the server every 3 s at the least.
const LONGEST_WAIT = 5;
const SUSPICIOUS_SILENCE = 6;
const POLL = { visible: 2, hidden: 30 };

function showConnection(state, banner) {
  document.body.dataset.connection = state;
  const indicator = {
    live: h("span.live", "Live"),
    silent: badge("warn", "clock", "No answer"),
    lost: badge("warn", "warning", "Disconnected"),
  };
  patch(document.getElementById("connection"), indicator[state]);
  patch(document.getElementById("banner"), banner && h("p.banner", banner));
}

/**
 * Runs `attempt` again and again until `signal` aborts; it calls its argument whenever it has fresh data.
 * A refusal that waiting will not mend is thrown. The window gets a "reconnected" event after an outage.
 */
export async function stayConnected(signal, attempt) {
  let [failures, lastHeard, silence] = [0, null, null];
  const since = () => (lastHeard ? ` What you see is from ${moment(lastHeard)}.` : "");
  const awaitAnswer = () => {
    clearTimeout(silence);
    const complain = () =>
      document.hidden ||
      failures ||
      signal.aborted ||
      showConnection("silent", `The server is not answering.${since()}`);
    silence = setTimeout(complain, 1000 * SUSPICIOUS_SILENCE);
  };
  const heard = () => {
    if (signal.aborted) return;
    if (["silent", "lost"].includes(document.body.dataset.connection))
      dispatchEvent(new Event("reconnected"));
    [failures, lastHeard] = [0, Date.now() / 1000];
    showConnection("live");
    awaitAnswer();
  };
  signal.addEventListener("abort", () => showConnection("idle"));
  addEventListener("visibilitychange", awaitAnswer, { signal });
  awaitAnswer();
  while (!signal.aborted) {
    try {
      await attempt(heard);
    } catch (error) {
      if (signal.aborted) return;
      if (error.isDamage || (error.status < 500 && error.status !== 429)) {
        clearTimeout(silence);
        showConnection("idle");
        throw error;
      }
      failures += 1;
      const cause =
        error instanceof Refusal
          ? `The server cannot answer: ${error.message}`
          : "The server is out of reach";
      showConnection("lost", `${cause.replace(/\.?$/, ".")}${since()} Trying again…`);
    }
    await pause(Math.min(0.25 * 2 ** failures, LONGEST_WAIT), signal, "online");
  }
}

/** Calls `refresh` every few seconds, and whenever this page has changed something on the server. */
export const poll = (signal, refresh) =>
  stayConnected(signal, async (heard) => {
    while (!signal.aborted) {
      await refresh();
      heard();
      await pause(document.hidden ? POLL.hidden : POLL.visible, signal, "visibilitychange", "datachange");
    }
  });
