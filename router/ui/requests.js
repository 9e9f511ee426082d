// The requests panel: its search and filters, and a list that stays usable while new requests arrive.

import { read } from "./api.js";
import { byId, element, isInUse, setText, tableHead, update } from "./page.js";
import { COLUMNS, SPANS, requestRows } from "./timeline.js";

const PAGE = 50;
const MOST = 1000; // the limit of /perf_metrics
const AIMING_MS = 1500;

const table = byId("requests");
const list = byId("request-list");
const opened = new Set();
let shown = [];
let shownQuery = null;
let limit = PAGE;
let isPaused = false;
let pointerMovedAt = -Infinity;
let wantedId = null;
let refresh = () => {};

byId("legend").append(...Object.keys(SPANS).map((name) => element("span", `key ${name}`, name)));

// An id may have been copied with quotes, or with the ellipsis that stands for its end.
const searched = () => byId("request-id").value.replace(/^[\s"'`]+|([\s"'`,…]|\.\.\.)+$/g, "");

export async function readRequests() {
  const fields = { search: searched(), order: byId("order").value, limit };
  const states = byId("state").value.split(" ");
  const found = new Map();
  let hasMore = false;
  for (const state of states) {
    // The running ones are read first, so a request that ends in between is in both replies instead of neither.
    const requests = await read(`perf_metrics?${new URLSearchParams({ ...fields, state })}`, "admin-key");
    hasMore ||= requests.length === fields.limit;
    for (const request of requests) {
      found.delete(request.id);
      found.set(request.id, request);
    }
  }
  return { requests: [...found.values()], hasMore, query: JSON.stringify([fields.search, fields.order, states]) };
}

// Redraws the list, and scrolls so that the row that is being read does not move.
function draw() {
  const scroller = getComputedStyle(list).overflowY === "auto" ? list : window;
  const frame = scroller === list ? list.getBoundingClientRect() : { top: 0, bottom: innerHeight };
  const top = (row) => row.getBoundingClientRect().top;
  const visible = [...table.tBodies].filter((row) => {
    const box = row.getBoundingClientRect();
    return box.bottom > frame.top && box.top < frame.bottom;
  });
  const isScrolled = visible[0] !== table.tBodies[0];
  const anchor =
    visible.find(isInUse) ?? visible.find((row) => opened.has(row.dataset.key)) ?? (isScrolled && visible.at(-1));
  const before = anchor && top(anchor);
  const rows = shown.map((request) => requestRows(request, opened.has(request.id)));
  update(table, rows.length ? [tableHead(COLUMNS), ...rows] : []);
  if (anchor?.isConnected) scroller.scrollBy(0, top(anchor) - before);
}

export function showRequests({ requests, hasMore, query }) {
  const isSameQuery = query === shownQuery;
  const isHeld = isPaused || performance.now() - pointerMovedAt < AIMING_MS;
  if (isSameQuery && isHeld && shown.length) {
    const fresh = new Map(requests.map((request) => [request.id, request]));
    if (!isPaused) shown = shown.map((request) => fresh.get(request.id) ?? request);
  } else {
    const listed = new Set(requests.map((request) => request.id));
    const inUse = new Set([...table.tBodies].filter(isInUse).map((row) => row.dataset.key));
    const kept = shown.filter(({ id }) => isSameQuery && !listed.has(id) && (opened.has(id) || inUse.has(id)));
    shown = [...requests, ...kept];
    kept.filter((request) => request.phase).forEach(follow);
  }
  shownQuery = query;
  for (const request of shown.filter((each) => each.request_id === wantedId)) {
    opened.add(request.id);
    wantedId = null;
  }
  draw();
  const none = searched() ? "No request on record has such an id." : "No such request is on record.";
  setText(byId("no-requests"), shown.length ? "" : none);
  byId("more").hidden = !hasMore || limit >= MOST;
}

// Fetches how a request has ended that was running, is being read, and is too old to be among the latest.
async function follow(request) {
  const search = new URLSearchParams({ request_id: request.request_id });
  const ended = (await read(`perf_metrics?${search}`, "admin-key").catch(() => [])).find(({ id }) => id === request.id);
  if (ended) shown = shown.map((each) => (each.id === ended.id ? ended : each));
}

export function clearRequests() {
  [shown, shownQuery] = [[], null];
  draw();
  setText(byId("no-requests"), "Requests are shown only with the admin key.");
  byId("more").hidden = true;
}

export function onQueryChange(refreshNow) {
  refresh = refreshNow;
}

// Lists only the request with this id, with its spans.
export function findRequest(id) {
  byId("request-id").value = wantedId = id;
  byId("state").selectedIndex = 0;
  byId("request-id").focus();
  byId("requests-panel").scrollIntoView({ block: "nearest" });
  changeQuery();
}

function changeQuery() {
  limit = PAGE;
  list.scrollTop = 0;
  refresh();
}

for (const id of ["request-id", "state", "order"]) byId(id).oninput = changeQuery;

function setPaused(value) {
  isPaused = value;
  setText(byId("pause"), isPaused ? "Resume" : "Pause");
  refresh();
}

byId("pause").onclick = () => setPaused(!isPaused);

byId("more").onclick = () => {
  limit = Math.min(MOST, 2 * limit);
  pointerMovedAt = -Infinity;
  [...table.querySelectorAll(".id")].at(-1).focus();
  setPaused(false);
};

// No row moves while the pointer is on its way to one.
table.onpointermove = (event) => {
  if (event.movementX || event.movementY) pointerMovedAt = performance.now();
};

table.onclick = (event) => {
  const row = event.target.closest("tr.cells")?.parentNode;
  const isSelecting = event.detail > 0 && !event.target.closest(".id") && !getSelection().isCollapsed;
  if (!row || isSelecting) return;
  if (!opened.delete(row.dataset.key)) opened.add(row.dataset.key);
  draw();
};

table.onkeydown = (event) => {
  const toggles = [...table.querySelectorAll(".id")];
  const place = toggles.indexOf(event.target);
  const next = { ArrowUp: place - 1, ArrowDown: place + 1, Home: 0, End: toggles.length - 1 }[event.key];
  if (place < 0 || !toggles[next]) return;
  event.preventDefault();
  toggles[next].focus();
};
