// A stream's history, carried forward by each newer result.

import { effectKey } from "./effects.js";

/** Make `result` the last point of `history`, for one outcome or, given null, for all. `time` may be null. */
export function extend(history, result, outcome, time) {
  const previous = history.n.at(-1) ?? 0;
  if (!result.n || result.n < previous) return;
  if (result.n > previous) {
    history.n.push(result.n);
    const latest = history.time.at(-1) ?? null;
    history.time.push(time == null ? latest : Math.max(time, latest)); // the server's clock may be ahead
  }
  const last = history.n.length - 1;
  const paths = new Map(history.effects.map((path) => [effectKey(path), path]));
  for (const effect of result.effects) {
    if (outcome != null && effect.outcome !== outcome) continue;
    let path = paths.get(effectKey(effect));
    if (!path) {
      const [estimate, lower, upper] = [0, 1, 2].map(() => Array(last).fill(null));
      path = { outcome: effect.outcome, arm: effect.arm, term: effect.term, estimate, lower, upper };
      history.effects.push(path);
    }
    path.estimate[last] = effect.estimate;
    [path.lower[last], path.upper[last]] = effect.cs ?? [null, null];
  }
}
