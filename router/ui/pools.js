// The pools panel: a table of workers for each model. Rates are the differences between two polls.

import { byId, element, row, table } from "./page.js";

let previousPoll = new Map();

function meter(share) {
  const fill = element("span");
  fill.style.width = `${100 * Math.min(1, share)}%`;
  return element("span", "gauge", element("span", "meter", fill), `${Math.round(100 * Math.min(1, share))}%`);
}

function workerRow(worker, now) {
  const before = previousPoll.get(worker.id);
  const rate = (field) => (before ? Math.max(0, worker[field] - before[field]) / (now - before.at) : 0);
  const state = element("span", `state ${worker.state === "ready" ? "good" : "bad"}`, worker.state);
  return row(
    element("span", `role ${worker.role}`, worker.role + (worker.pool === worker.role ? "" : " (flipped)")),
    element("code", "", worker.id),
    worker.host,
    state,
    `${worker.running} + ${worker.waiting}`,
    meter(rate("busy_seconds")),
    meter(worker.kv_blocks_held / Math.max(1, worker.kv_blocks_total)),
    Math.round(rate("prompt_tokens_computed") + rate("tokens_generated")).toLocaleString("en"),
  );
}

export function showPools({ workers, queued }) {
  const now = performance.now() / 1000;
  const headings = ["Role", "Worker", "Host", "State", "Run + wait", "Busy", "KV held", "Tokens/s"];
  workers.sort((a, b) => b.role.localeCompare(a.role) || a.id.localeCompare(b.id));
  const parts = [...new Set(workers.map((worker) => worker.model))].sort().flatMap((model) => {
    const rows = workers.filter((worker) => worker.model === model).map((worker) => workerRow(worker, now));
    return [element("h3", "", model), table(headings, rows)];
  });
  byId("pools").replaceChildren(...(parts.length ? parts : [element("p", "quiet", "No worker has joined.")]));
  byId("summary").textContent = `${workers.length} workers, ${queued} jobs queued at this router`;
  const connected = workers.filter((worker) => worker.state !== "connecting");
  previousPoll = new Map(connected.map((worker) => [worker.id, { ...worker, at: now }]));
}
