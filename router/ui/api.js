// Requests to the router, with the keys from the page's header. Every failure becomes a `Failure` that says why.

import { byId } from "./page.js";

const TIMEOUT_SECONDS = 8;
export const KEY_NAMES = { "admin-key": "admin key", "api-key": "API key" };

// `kind` is "no key", "wrong key", "outage" or "refusal".
export class Failure extends Error {
  constructor(kind, message, reply = null) {
    super(message);
    this.kind = kind;
    this.status = reply?.status;
    this.requestId = reply?.headers.get("x-request-id");
  }
}

async function failureOf(reply, keyName, hasKey) {
  if (reply.status === 401 && hasKey) return new Failure("wrong key", `The router does not accept this ${keyName}.`);
  if (reply.status === 401) return new Failure("no key", `Enter the ${keyName} above.`);
  const message = (await reply.json().catch(() => null))?.error?.message;
  if (message) return new Failure("refusal", message, reply);
  return new Failure("outage", `Something in front of the router answered with status ${reply.status}.`);
}

// Fetches a route with the key in the input `keyField`.
export async function call(path, keyField, options = {}) {
  const key = byId(keyField).value.trim();
  const keyName = KEY_NAMES[keyField];
  if (/[^\x20-\x7e\xa0-\xff]/.test(key)) {
    const advice = "Check the keyboard's layout, or paste it again.";
    throw new Failure("wrong key", `This ${keyName} has a character that HTTP cannot send. ${advice}`);
  }
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const reply = await fetch(path, { ...options, headers, cache: "no-store" });
  if (!reply.ok) throw await failureOf(reply, keyName, Boolean(key));
  return reply;
}

// Puts the errors of `fetch` and of reading a body into words.
export function asFailure(error) {
  if (error instanceof Failure) return error;
  if (error.name === "TimeoutError") return new Failure("outage", `The router gave no answer in ${TIMEOUT_SECONDS} s.`);
  if (error.name === "SyntaxError") return new Failure("outage", "Something other than the router answered.");
  return new Failure("outage", "The router cannot be reached. It may be stopped, or the network may be down.");
}

export async function read(path, keyField) {
  try {
    return await (await call(path, keyField, { signal: AbortSignal.timeout(1000 * TIMEOUT_SECONDS) })).json();
  } catch (error) {
    throw asFailure(error);
  }
}

export async function* chunksOf(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let buffer = "", part; !(part = await reader.read()).done; ) {
    const events = (buffer + part.value).split("\n\n");
    buffer = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      if (event.startsWith("data: ")) yield JSON.parse(event.slice("data: ".length));
    }
  }
  throw new Failure("outage", "The connection closed before the answer was complete.");
}

// Calls `refresh` once a second while the page is visible, and returns a function that calls it at once.
// `refresh` gets a function that tells whether a later call has made its own replies out of date.
export function poll(refresh) {
  let timer, latest;
  async function run() {
    clearTimeout(timer);
    const turn = (latest = {});
    try {
      if (!document.hidden) await refresh(() => turn !== latest);
    } finally {
      if (turn === latest) timer = setTimeout(run, 1000);
    }
  }
  timer = setTimeout(run);
  return run;
}
