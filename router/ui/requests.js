// The requests panel: each recent request as a timeline. A click shows its spans, with the worker of each.

import { byId, duration, element, row, table } from "./page.js";

const PHASES = ["prepare", "queue", "wait", "prefill", "transfer", "decode", "media", "lost"];
const opened = new Set();
let shown = "";

byId("legend").append(...PHASES.map((phase) => element("span", `key ${phase}`, phase)));

function track(spans, seconds) {
  const bars = spans.map((span) => {
    const bar = element("span", `span ${span.name}`);
    bar.style.left = `${(100 * span.start) / seconds}%`;
    bar.style.width = `${(100 * (span.end - span.start)) / seconds}%`;
    bar.title = `${span.name}: ${duration(span.end - span.start)}`;
    return bar;
  });
  return element("span", "track", ...bars);
}

function rowsOf(request) {
  const toggle = element("button", "id", request.request_id);
  toggle.title = request.request_id;
  const main = row(
    new Date(1000 * request.arrival).toLocaleTimeString("en-GB"),
    toggle,
    element("span", `state ${request.status === 200 ? "good" : "bad"}`, request.status),
    `${request.prompt_tokens} → ${request.completion_tokens}`,
    duration(request.first_token),
    request.longest_gap ? duration(request.longest_gap) : "",
    duration(request.seconds),
    track(request.spans, request.seconds),
  );
  const parts = request.spans.map((span) => {
    const place = span.worker ? element("code", "", span.worker) : "router";
    return row("", place, span.name, "", "", "", duration(span.end - span.start), track([span], request.seconds));
  });
  const about = element("td", "", `${request.model}, key ${request.key}, ${request.cached_tokens} tokens cached`);
  about.colSpan = 7;
  parts.push(element("tr", "", element("td"), about));
  const show = () => {
    toggle.ariaExpanded = opened.has(request.id);
    for (const part of parts) Object.assign(part, { className: "part", hidden: !opened.has(request.id) });
  };
  toggle.onclick = () => {
    if (!opened.delete(request.id)) opened.add(request.id);
    show();
  };
  show();
  return [main, ...parts];
}

export function showRequests(requests) {
  const ids = `${requests.map((request) => request.id)}.`;
  if (shown === ids && byId("requests").hasChildNodes()) return; // redrawing would clear the user's selection
  shown = ids;
  const headings = ["Time", "Request", "Status", "Tokens", "TTFT", "Max ITL", "Latency", "Timeline"];
  const none = element("p", "quiet", "No request is on record.");
  byId("requests").replaceChildren(requests.length ? table(headings, requests.flatMap(rowsOf)) : none);
}
