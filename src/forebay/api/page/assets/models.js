// The list of models, each with its state and memory.

import { goToCharts } from "./activity.js";
import { chatWith, mayTalk } from "./chat.js";
import { byId, bytes, html, patch } from "./dom.js";
import { keyOf } from "./history.js";

const STATES = {
  ready: ["Ready", "green"],
  loading: ["Loading", "amber"],
  unloading: ["Unloading", "amber"],
  unloaded: ["Not loaded", "mist"],
  failed: ["Failed to load", "rose"],
  down: ["Engine down", "rose"],
};

function row(model) {
  const { name, task, aliases, state, error, used_bytes } = model;
  const [label, colour] = STATES[state];
  const facts = [task, state === "unloaded" && "loads on first use", aliases.length > 0 && `also named ${aliases.join(", ")}`];
  const title = state === "ready" ? html("button", { class: "link", "data-chart": name }, name) : html("span", {}, name);
  return html(
    "li",
    {},
    html("p", { class: "name" }, title, " ", html("small", { class: "quiet" }, facts.filter(Boolean).join(" · "))),
    html("span", { class: "state" }, html("i", { class: `dot ${colour}` }), label),
    html("b", { class: "size" }, used_bytes ? bytes(used_bytes) : "–"),
    mayTalk(model) && html("button", { "data-chat": name, "aria-label": `Chat with ${name}` }, "Chat"),
    error !== null && html("p", { class: "error" }, error),
  );
}

export function showModels({ models }) {
  byId("listing").hidden = !models.length;
  patch(byId("listed"), models.map(row));
}

byId("listed").onclick = ({ target }) => {
  const { chart, chat } = target.dataset;
  if (chart) goToCharts(keyOf(chart));
  if (chat) chatWith(chat);
};
