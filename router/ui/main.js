// The dashboard's entry point. It polls the router once a second while the page is visible.

import { listModels } from "./chat.js";
import { byId, read, showProblem } from "./page.js";
import { showPools } from "./pools.js";
import { showRequests } from "./requests.js";

for (const id of ["admin-key", "api-key"]) {
  byId(id).value = sessionStorage.getItem(id) ?? "";
  byId(id).oninput = () => sessionStorage.setItem(id, byId(id).value);
}

async function refresh() {
  listModels().catch(() => {}); // the chat panel shows the error when a message is sent
  const search = new URLSearchParams({ order: byId("order").value, limit: 25 });
  if (byId("request-id").value.trim()) search.set("request_id", byId("request-id").value.trim());
  try {
    showPools(await read("cluster", "admin-key"));
    showRequests(await read(`perf_metrics?${search}`, "admin-key"));
    showProblem("problem", "");
  } catch (error) {
    showProblem("problem", error.name === "Error" ? error.message : `The router does not answer (${error.message}).`);
    for (const id of ["summary", "pools", "requests"]) byId(id).replaceChildren();
  }
}

for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((done) => setTimeout(done, 1000));
}
