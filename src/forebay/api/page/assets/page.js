// Asks for the status every second while the page is in view, and shows it, or why there is none.

import { showActivity } from "./activity.js";
import { call, hasKey, keepKey } from "./api.js";
import { showPlayground } from "./chat.js";
import { byId, number, patch } from "./dom.js";
import { record } from "./history.js";
import { showMemory } from "./memory.js";
import { showModels } from "./models.js";
import { showRepository } from "./repository.js";

const PERIOD = 1000;
const PATIENCE = 5000;
const main = document.querySelector("main");

function showState(state, label, notice = "") {
  document.body.dataset.state = state;
  document.title = state === "serving" ? "Forebay" : `${label} · Forebay`;
  patch(byId("state"), [new Text(label)]);
  patch(byId("notice"), [new Text(notice)]);
  byId("notice").hidden = !notice;
}

function showRefusals(count) {
  byId("refusals").hidden = !count;
  patch(byId("refusals"), [new Text(`${number(count)} request${count === 1 ? "" : "s"} refused (429)`)]);
}

function show(status) {
  const ailing = status.models.find((model) => model.state === "down");
  if (status.stopping) showState("ailing", "Stopping", "The server is letting its last requests finish.");
  else if (status.fault) showState("ailing", "Engine down", status.fault);
  else if (ailing) showState("ailing", "Engine down", `${ailing.name}: ${ailing.error}`);
  else showState("serving", "Serving");
  byId("links").hidden = hasKey(); // A link cannot carry the key.
  byId("metrics").hidden = !status.has_metrics;
  byId("version").textContent = status.version;
  main.hidden = false;
  record(status);
  showRefusals(status.refused);
  showModels(status);
  showPlayground(status);
  showMemory(status);
  showActivity();
  showRepository(status.repository);
}

async function askForKey() {
  showState("locked", "Locked");
  main.hidden = true;
  byId("lock").hidden = false;
  byId("refused").hidden = !hasKey();
  byId("key").focus();
  await new Promise((resolve) => {
    byId("lock").onsubmit = (event) => resolve(event.preventDefault());
  });
  keepKey(byId("key").value.trim());
  byId("lock").reset();
  byId("lock").hidden = true;
}

async function fetchStatus() {
  try {
    return await (await call("status", AbortSignal.timeout(PATIENCE))).json();
  } catch (error) {
    if (error.status === 401) return askForKey().then(fetchStatus);
    const cause = error.status ? error.message : "The server does not answer.";
    showState("gone", error.status === 429 ? "Overloaded" : "Unreachable", `${cause} The page keeps trying.`);
    return null;
  }
}

for (;;) {
  while (document.hidden) await new Promise((wake) => document.addEventListener("visibilitychange", wake, { once: true }));
  const status = await fetchStatus();
  if (status) show(status);
  await new Promise((wake) => setTimeout(wake, PERIOD));
}
