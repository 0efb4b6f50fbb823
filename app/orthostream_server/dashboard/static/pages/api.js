// Requests to the server. The key travels in a header, never in an address.

const KEY = "orthostream.key";
const SILENCE = 40; // seconds; the server pings an idle live connection well within this

/** The server's answer to a request that it would not take. Any other error means that it was not reached. */
export class Refusal extends Error {
  constructor(response, { message, row, code }) {
    super(message ?? `The server answered ${response.status}.`);
    this.status = response.status;
    this.row = row;
    this.isDamage = code === 500; // the server's own word that a stream's stored data cannot be used
    this.retryAfter = Number(response.headers.get("Retry-After")) || 1;
  }
}

export const savedKey = () => sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY);

export function saveKey(key, remember) {
  for (const storage of [sessionStorage, localStorage]) storage.removeItem(KEY);
  if (key) (remember ? localStorage : sessionStorage).setItem(KEY, key);
}

export const streamPath = (name) => `v1/streams/${encodeURIComponent(name)}`;

export const streamLink = (name) => `#/streams/${encodeURIComponent(name)}`;

export const sourcePath = (name) => `v1/sources/${encodeURIComponent(name)}`;

export const sourceLink = (name) => `#/sources/${encodeURIComponent(name)}`;

export const shellQuoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** A server without keys also answers 403, to another site's page, and no key would mend that. */
export const needsKey = ({ status }) => status === 401 || (status === 403 && Boolean(savedKey()));

export async function request(path, { headers, ...options } = {}) {
  const authorization = savedKey() && { Authorization: `Bearer ${savedKey()}` };
  const response = await fetch(path, {
    ...options,
    cache: "no-store",
    headers: { ...authorization, ...headers },
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({})); // a proxy's error page is not JSON
  throw new Refusal(response, body);
}

/** Gives up on a server that has gone silent, so that a page never hangs on one request. */
export async function read(path, signal) {
  const patience = AbortSignal.any([signal, AbortSignal.timeout(1000 * SILENCE)].filter(Boolean));
  return (await request(path, { signal: patience })).json();
}

export const write = (path, method, fields) =>
  request(path, { method, headers: { "Content-Type": "application/json" }, body: JSON.stringify(fields) });

/** Has the open page read again what it shows, and not wait for its next turn. */
export const announceChange = () => dispatchEvent(new Event("datachange"));

export const explain = (error) =>
  error instanceof Refusal
    ? error.message
    : "The server could not be reached. Check the connection and try again.";

/** Waits for `seconds`, or until `signal` aborts or the window sees one of `events`. */
export function pause(seconds, signal, ...events) {
  return new Promise((resolve) => {
    const over = new AbortController();
    const finish = () => {
      clearTimeout(timer);
      over.abort();
      resolve();
    };
    const timer = setTimeout(finish, signal?.aborted ? 0 : 1000 * seconds);
    signal?.addEventListener("abort", finish, { signal: over.signal });
    for (const event of events) addEventListener(event, finish, { signal: over.signal });
  });
}

/** Each result that /live sends. EventSource cannot send a header, so the events are read with fetch. */
export async function* liveResults(name, signal) {
  const stop = new AbortController();
  const watchdog = () => setTimeout(() => stop.abort(), 1000 * SILENCE);
  let timer = watchdog();
  try {
    const response = await request(`${streamPath(name)}/live`, {
      signal: AbortSignal.any([signal, stop.signal]),
    });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let unfinished = "";
    for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
      clearTimeout(timer);
      timer = watchdog();
      const lines = (unfinished + chunk.value).split("\n");
      unfinished = lines.pop();
      const newest = lines.findLast((line) => line.startsWith("data:"));
      if (newest) yield JSON.parse(newest.slice("data:".length));
    }
  } finally {
    clearTimeout(timer);
    stop.abort();
  }
}
