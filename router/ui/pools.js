// The cluster's main figures, its warnings, and a table of workers for each model.
// Rates are the differences between two polls.

import { byId, count, element, keyed, tableHead, tableRow, update, wideRow } from "./page.js";

const COLUMNS = {
  role: "Role",
  worker: "Worker",
  state: "State",
  jobs: "Run + wait",
  busy: "Busy",
  kv: "KV held",
  rate: "Tokens/s",
};
const STATES = {
  connecting: "This router has no session with it. It may be starting, dead or out of reach.",
  stalled: "Its engine has stopped making progress, so it gets no requests.",
  draining: "It is handing its requests over, and will then exit.",
  flipping: "It is handing its requests over, and will then change its role.",
  updating: "It is finishing its requests, and will then load new weights.",
  released: "Its memory is released until POST /resume_memory.",
  outdated: "It does not have the recorded weights, so it gets no new requests.",
};
const SHORTEST_INTERVAL = 0.9; // workers report four times a second, so a rate over less time would jump about

let counted = { at: 0, workers: new Map() };
let rates = new Map();

function updateRates(workers) {
  const now = performance.now() / 1000;
  if (now - counted.at < SHORTEST_INTERVAL && counted.workers.size) return;
  const connected = workers.filter((worker) => worker.state !== "connecting");
  rates = new Map(
    connected.map((worker) => {
      const before = counted.workers.get(worker.id) ?? worker;
      const rate = (field) => Math.max(0, worker[field] - before[field]) / (now - counted.at);
      const [busy, prompt, output] = ["busy_seconds", "prompt_tokens_computed", "tokens_generated"].map(rate);
      return [worker.id, { busy, prompt, output }];
    }),
  );
  counted = { at: now, workers: new Map(connected.map((worker) => [worker.id, worker])) };
}

const ratesOf = (worker) => rates.get(worker.id) ?? { busy: 0, prompt: 0, output: 0 };
const percent = (share) => `${Math.round(100 * Math.min(1, share))}%`;
const sum = (workers, figure) => workers.reduce((total, worker) => total + figure(worker), 0);

function kvShare(workers) {
  return sum(workers, (each) => each.kv_blocks_held) / Math.max(1, sum(workers, (each) => each.kv_blocks_total));
}

function meter(share) {
  const fill = element("span");
  fill.style.width = percent(share);
  return element("span", "gauge", element("span", "meter", fill), percent(share));
}

function workerRows(worker) {
  const { busy, prompt, output } = ratesOf(worker);
  const tone = { ready: "good", connecting: "bad", stalled: "bad", outdated: "bad" }[worker.state] ?? "warn";
  const cells = tableRow(COLUMNS, {
    role: element("span", `role ${worker.role}`, worker.role + (worker.pool === worker.role ? "" : " (flipped)")),
    worker: element("span", "", element("code", "", worker.id), " ", element("span", "host quiet", worker.host)),
    state: element("span", tone, worker.state),
    jobs: `${worker.running} + ${worker.waiting}`,
    busy: meter(busy),
    kv: worker.kv_blocks_total ? meter(kvShare([worker])) : "",
    rate: count(prompt + output),
  });
  const notes = [STATES[worker.state], worker.problem, ...worker.warnings].filter(Boolean);
  const noteRows = notes.map((note) => wideRow(COLUMNS, element("p", "quiet", note)));
  return keyed(worker.id, element("tbody", "", cells, ...noteRows));
}

function figures(workers, queued) {
  const decoders = workers.filter((worker) => worker.role === "decode");
  const shown = {
    "Workers ready": `${workers.filter((worker) => worker.state === "ready").length} of ${workers.length}`,
    "Jobs running": count(sum(workers, (worker) => worker.running)),
    "Queued here": count(queued),
    "Prompt tok/s": count(sum(workers, (worker) => ratesOf(worker).prompt)),
    "Output tok/s": count(sum(workers, (worker) => ratesOf(worker).output)),
    "Decode KV held": percent(kvShare(decoders)),
  };
  return Object.entries(shown).map(([name, value]) =>
    element("div", "panel", element("dt", "", name), element("dd", "", value)),
  );
}

export function showCluster({ workers, queued, problems }) {
  updateRates(workers);
  workers.sort((a, b) => b.role.localeCompare(a.role) || a.id.localeCompare(b.id));
  const pools = [...new Set(workers.map((worker) => worker.model))].sort().map((model) => {
    const rows = workers.filter((worker) => worker.model === model).map(workerRows);
    const table = element("table", "", tableHead(COLUMNS), ...rows);
    return keyed(model, element("div", "", element("h3", "", model), table));
  });
  update(byId("pools"), pools.length ? pools : [element("p", "quiet", "No worker has joined.")]);
  update(byId("figures"), figures(workers, queued));
  update(byId("warnings"), problems.map((problem) => keyed(problem, element("p", "notice bad", problem))));
}

export function clearCluster() {
  update(byId("pools"), [element("p", "quiet", "The workers are shown only with the admin key.")]);
  for (const id of ["figures", "warnings"]) update(byId(id), []);
}
