// DOM and HTTP functions for all panels.
// Text reaches the page only through `element` and `textContent`, so it is never parsed as HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

export function table(headings, rows) {
  const head = element("tr", "", ...headings.map((heading) => element("th", "", heading)));
  return element("table", "", element("thead", "", head), element("tbody", "", ...rows));
}

export const row = (...cells) => element("tr", "", ...cells.map((cell) => element("td", "", cell)));

export function duration(seconds) {
  if (seconds === null) return "";
  return seconds < 1 ? `${(1000 * seconds).toFixed(seconds < 0.01 ? 1 : 0)} ms` : `${seconds.toFixed(2)} s`;
}

export function showProblem(id, message) {
  byId(id).textContent = message;
  byId(id).hidden = !message;
}

// Fetches a route with the key in the input `keyField`. On failure it throws an error with the router's own message.
export async function call(path, keyField, options = {}) {
  const key = byId(keyField).value.trim();
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const reply = await fetch(path, { ...options, headers });
  if (reply.ok) return reply;
  if (reply.status === 401) throw new Error(`Enter a valid ${keyField === "api-key" ? "API" : "admin"} key above.`);
  const body = await reply.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The router answered with status ${reply.status}.`);
}

export async function read(path, keyField) {
  return (await call(path, keyField, { signal: AbortSignal.timeout(8000) })).json();
}
