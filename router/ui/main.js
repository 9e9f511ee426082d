// The dashboard's entry point. It keeps the keys, and polls the router for all panels.

import { Failure, KEY_NAMES, poll, read } from "./api.js";
import { refreshModels } from "./chat.js";
import { byId, setText, showProblem } from "./page.js";
import { clearCluster, showCluster } from "./pools.js";
import { clearRequests, onQueryChange, readRequests, showRequests } from "./requests.js";

function showHealth(text, tone) {
  setText(byId("health"), text);
  byId("health").className = `badge ${tone}`;
}

async function refreshCluster(isOutdated) {
  try {
    const [cluster, requests] = await Promise.all([read("cluster", "admin-key"), readRequests()]);
    if (isOutdated()) return;
    showCluster(cluster);
    showRequests(requests);
    showProblem("problem", null);
    showHealth(...(cluster.problems.length ? ["Needs attention", "bad"] : ["Serving", "good"]));
    document.body.classList.remove("stale");
  } catch (error) {
    if (!(error instanceof Failure)) throw error;
    if (isOutdated()) return;
    const isOutage = error.kind === "outage";
    if (isOutage) {
      error.message += " The page keeps trying, and shows what it last knew.";
    } else {
      clearCluster();
      clearRequests();
    }
    showProblem("problem", error);
    showHealth(...(isOutage ? ["Unreachable", "bad"] : ["Needs the admin key", ""]));
    document.body.classList.toggle("stale", isOutage);
  }
}

const refreshNow = { "admin-key": poll(refreshCluster), "api-key": poll(refreshModels) };
onQueryChange(refreshNow["admin-key"]);

for (const id of Object.keys(KEY_NAMES)) {
  byId(id).value = sessionStorage.getItem(id) ?? "";
  byId(id).oninput = () => sessionStorage.setItem(id, byId(id).value);
  byId(id).onchange = refreshNow[id];
}
document.onvisibilitychange = () => Object.values(refreshNow).forEach((refresh) => refresh());
