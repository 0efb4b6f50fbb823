// Keeps one stream's data current: results as they are pushed, the rest only when it has gone stale.

import { extend } from "../view/history.js";
import { liveResults, pause, read, streamPath } from "./api.js";

// Seconds between fetches while events flow. An idle stream needs only the first.
const EVERY = { activity: 3, diagnostics: 10, history: 15 };
const WHILE_HIDDEN = 30;

const seconds = () => performance.now() / 1000;
const phase = (result) =>
  [
    result.status,
    result.closed,
    result.revision,
    result.rebuilding == null,
    ...result.arms.map((arm) => arm.allocation),
  ].join();
// The spec that the result was counted by, which during a rebuild is not yet the one that was asked for.
const specOfResult = (activity) => activity.old_spec ?? activity.spec;
const received = (result) => result.n + result.pending + result.skipped;

/**
 * Calls `show` with the view's data until `signal` aborts or the connection breaks. `chartedOutcome` says
 * whose history is wanted, null being every outcome's. `heard` is called on each answer from the server.
 */
export async function follow(name, { show, chartedOutcome, heard, signal: outer }) {
  const finished = new AbortController();
  const signal = AbortSignal.any([outer, finished.signal]);
  const path = streamPath(name);
  const [about, first] = await Promise.all([read(path, signal), read(`${path}/estimate`, signal)]);
  const data = {
    spec: specOfResult(about),
    result: first,
    activity: about,
    history: null,
    diagnostics: null,
  };
  const fetched = { activity: { at: seconds(), result: first } };
  let lastEvent = about.last_event_age == null ? null : seconds() - about.last_event_age;
  let outcome = chartedOutcome(data.spec, first);

  function publish() {
    // After a change of spec, its result may come first.
    const outcomes = data.spec.outcomes.map(({ name }) => name);
    if (!data.history || !data.result.effects.every((effect) => outcomes.includes(effect.outcome))) return;
    extend(data.history, data.result, outcome, data.spec.time ? null : Date.now() / 1000);
    data.activity.last_event_age = lastEvent == null ? null : seconds() - lastEvent;
    if (!signal.aborted) show(data);
  }

  function take(result) {
    if (received(result) > received(data.result)) lastEvent = seconds();
    data.result = result;
    heard();
    publish();
  }

  function isStale(part) {
    if (!fetched[part]) return true;
    const { at, result } = fetched[part];
    const doubled = part !== "activity" && data.result.n > 2 * result.n;
    const leapt = doubled || phase(data.result) !== phase(result);
    const waited = seconds() - at >= (document.hidden ? WHILE_HIDDEN : EVERY[part]);
    return leapt || (waited && (part === "activity" || result !== data.result));
  }

  const fetchers = {
    async activity() {
      data.activity = await read(path, signal);
      data.spec = specOfResult(data.activity);
      if (data.activity.created !== about.created) finished.abort(); // another stream has taken its name
      if (data.activity.last_event_age != null) lastEvent = seconds() - data.activity.last_event_age;
    },
    async diagnostics() {
      data.diagnostics = await read(`${path}/diagnostics`, signal);
    },
    async history() {
      const wanted = chartedOutcome(data.spec, data.result);
      const query = wanted == null ? "" : `?${new URLSearchParams({ outcome: wanted })}`;
      try {
        data.history = await read(`${path}/history${query}`, signal);
      } catch (error) {
        if (error.status === 422) return finished.abort(); // a rebuild has just dropped that outcome
        throw error;
      }
      outcome = wanted;
    },
  };

  async function refresh() {
    while (!signal.aborted) {
      if (chartedOutcome(data.spec, data.result) !== outcome) delete fetched.history;
      const stale = Object.keys(fetchers).filter(isStale);
      for (const part of stale) fetched[part] = { at: seconds(), result: data.result };
      await Promise.all(stale.map((part) => fetchers[part]().then(heard).then(publish)));
      if (!stale.length) publish(); // the age of the last event moves on
      await pause(1, signal, "outcomechange", "datachange", "visibilitychange");
    }
  }

  // A browser allows six connections to a server, so a tab that is out of sight gives its own up.
  async function listen() {
    while (!signal.aborted) {
      if (document.hidden) {
        await pause(WHILE_HIDDEN, signal, "visibilitychange");
        take(await read(`${path}/estimate`, signal));
        continue;
      }
      const hidden = new AbortController();
      addEventListener("visibilitychange", () => hidden.abort(), { once: true, signal });
      try {
        for await (const result of liveResults(name, AbortSignal.any([signal, hidden.signal]))) take(result);
        return;
      } catch (error) {
        if (!hidden.signal.aborted) throw error;
      }
    }
  }

  // A change may leave the result as it is, as a split for next week does.
  const forget = () => ["activity", "history"].forEach((part) => delete fetched[part]);
  addEventListener("datachange", forget, { signal, capture: true });
  try {
    await Promise.race([refresh(), listen()]);
  } finally {
    finished.abort();
  }
}
