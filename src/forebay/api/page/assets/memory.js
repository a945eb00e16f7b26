// Each budget as a stacked bar, and the memory accounts.

import { byId, bytes, html, patch, percent } from "./dom.js";

/** Each part's label, colour and meaning, in the bar's order. Those that never change come first. */
const PARTS = {
  margin: ["Margin", "mist", "Kept free for what cannot be measured exactly"],
  runtime: ["Runtime", "slate", "Python, its libraries and the tokenizer"],
  grpc: ["gRPC", "sand", "gRPC's connections"],
  weights: ["Weights", "blue", "The model's weights"],
  workspace: ["Workspace", "sky", "The activations of one step"],
  disk: ["Disk cache's buffers", "sand", "KV pages on their way to or from the disk"],
  loaded: ["Loaded models", "blue", "The weights, processes, KV cache and requests of the models listed above"],
  models: ["Repository models", "violet", "The repository's loaded models"],
  tensors: ["Repository inputs and outputs", "rose", "The tensors of requests that the repository's models are working on"],
  requests: ["Requests", "amber", "Connections, request bodies, prompts and answers"],
  kv: ["KV in use", "teal", "The KV cache of running requests"],
  cache: ["KV cached", "green", "The KV cache of finished requests, which a prompt with the same start reuses"],
};

function budget({ name, budget, parts }) {
  const others = Object.keys(parts).filter((part) => !(part in PARTS));
  const shown = [...others, ...Object.keys(PARTS).filter((part) => part in parts)].map((part) => {
    const [label, colour, meaning] = PARTS[part] ?? [part[0].toUpperCase() + part.slice(1), "sand"];
    return { label, colour, meaning, size: parts[part] };
  });
  const used = shown.reduce((sum, { size }) => sum + size, 0);
  const segment = ({ label, colour, size }) =>
    html("i", { class: colour, title: `${label}: ${bytes(size)}`, style: { width: `${(100 * size) / budget}%` } });
  const entry = ({ label, colour, meaning, size }) =>
    html("li", { title: meaning }, html("i", { class: `dot ${colour}` }), label, " ", html("b", {}, bytes(size)));
  return html(
    "div",
    { class: "budget" },
    html("header", {}, html("h2", {}, name), html("span", { class: "total" }, html("b", {}, bytes(used)), ` of ${bytes(budget)}`)),
    html("div", { class: "bar", role: "img", "aria-label": `${percent(used / budget)} of the budget is taken` }, shown.map(segment)),
    html("ul", { class: "legend" }, [...shown, { label: "Free", colour: "free", size: Math.max(0, budget - used) }].map(entry)),
  );
}

function account({ name, used, limit, waiting }) {
  return html(
    "div",
    {},
    html("p", {}, html("code", {}, name), waiting > 0 && html("b", { class: "waits" }, `${waiting} waiting`), `${bytes(used)} of ${bytes(limit)}`),
    html("div", { class: "bar" }, html("i", { class: "amber", style: { width: `${(100 * used) / limit}%` } })),
  );
}

export function showMemory({ memory, accounts }) {
  patch(byId("memory"), memory.map(budget));
  patch(byId("accounts"), accounts.map(account));
}
