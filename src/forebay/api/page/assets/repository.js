// A repository: each ensemble as a graph, with where its requests wait, and a table of all the models.

import { goToCharts } from "./activity.js";
import { byId, duration, html, number, patch, svg } from "./dom.js";
import { keyOf, subjects } from "./history.js";
import { layOut } from "./layout.js";

const KINDS = { onnxruntime: "ONNX", python: "Python", vllm: "language", ensemble: "ensemble" };
const pixels = (sizes) => Object.fromEntries(Object.entries(sizes).map(([name, size]) => [name, `${size}px`]));

function recent({ name, version }) {
  const subject = subjects.get(keyOf(name, version));
  return { ...subject?.readings.at(-1), ...subject?.points.at(-1) };
}

/** The ensemble's own queue comes first, and the response last. A member's figures count its other callers too. */
function stations(ensemble) {
  const entry = { ...recent(ensemble), title: "Queue", place: "to be admitted", kind: "", held: 0, sources: [] };
  const steps = ensemble.steps.map(({ model, version, sources, held }) => {
    const own = { sources: sources.map((source) => source + 1), held };
    if (model === null) return { ...own, title: "Response", running: entry.running, note: `${number(entry.answered)}/s, in ${duration(entry.whole)}` };
    const member = recent({ name: model, version });
    const inside = member.steps?.length ? stations(member).slice(1).reduce((sum, each) => sum + waits(each), 0) : 0;
    return { ...member, ...own, inside, title: model, place: `for ${model}`, note: `${number(member.running)} running` };
  });
  return [{ ...entry, note: `${entry.running} of ${ensemble.admits} admitted` }, ...steps];
}

const waits = ({ waiting = 0, held, inside = 0 }) => waiting + held + inside;

function node(station, [left, top, width, height], worst) {
  const { name, version, title, kind, note, waiting, held, inside, queued, place } = station;
  const style = pixels({ left, top, width, minHeight: height });
  const head = [html("b", {}, title), html("span", {}, note, html("small", {}, KINDS[kind]))];
  if (!place) return html("div", { class: "node end", style }, head);
  const lines = [waiting > 0 && `${waiting} queued`, held > 0 && `${held} held`, inside > 0 && `${inside} inside`].filter(Boolean);
  return html(
    "button",
    {
      class: `node ${station === worst ? "worst" : ""}`,
      style,
      "data-key": keyOf(name, version),
      title: Number.isFinite(queued) ? `${title}: lately ${duration(queued)} in its queue` : title,
    },
    head,
    html("span", { class: lines.length ? "waits" : "quiet" }, lines.join(", ") || "none waiting"),
  );
}

function pipeline(ensemble, room, nodeHeight) {
  const all = stations(ensemble);
  const worst = all.filter(waits).sort((a, b) => waits(b) - waits(a))[0];
  const { size: [width, height], boxes, edges } = layOut(all.map((station) => station.sources), room, nodeHeight);
  const edge = ({ to, path, head }) =>
    svg("g", { class: all[to].running ? "flowing" : "" }, svg("path", { class: "edge", d: path }), svg("path", { class: "head", d: head }));
  const verdict = worst ? `Most requests wait ${worst.place}` : all[0].running ? "Nothing waits" : "Idle";
  return html(
    "figure",
    { class: "pipeline" },
    html("figcaption", {}, html("b", {}, ensemble.name), ` v${ensemble.version}`, html("span", { class: worst ? "waits" : "" }, verdict)),
    html(
      "div",
      { class: "scrolls" },
      html(
        "div",
        { class: "graph", style: pixels({ width, height }) },
        svg("svg", { width, height, "aria-hidden": true }, edges.map(edge)),
        all.map((station, place) => node(station, boxes[place], worst)),
      ),
    ),
  );
}

function table({ models, unavailable }) {
  const cells = (tag, ...texts) => texts.map((text) => html(tag, {}, text));
  const served = (model) => {
    const { answered, whole, queued } = recent(model);
    const name = html("button", { class: "link", "data-key": keyOf(model.name, model.version) }, model.name);
    const figures = [...[model.running, model.waiting, answered].map(number), ...[whole, queued].map(duration), number(model.failed)];
    return html("tr", {}, html("th", { scope: "row" }, name, ` v${model.version}`), cells("td", KINDS[model.kind], ...figures));
  };
  const failed = ([name, reason]) =>
    html("tr", {}, html("th", { scope: "row" }, name), html("td", { colspan: 7, class: "error" }, reason));
  const rows = [...models.map(served), ...Object.entries(unavailable).map(failed)];
  if (!rows.length) return [html("caption", { class: "quiet" }, "No model is loaded.")];
  const titles = cells("th", "Model", "Kind", "Running", "Waiting", "Requests/s", "Latency", "In queue", "Failed");
  return [html("thead", {}, html("tr", {}, titles)), html("tbody", {}, rows)];
}

const MIN_NODE_HEIGHT = 74;
let nodeHeights = [];
let shown = null;

/** A graph's nodes are as high as the highest has been at this width, so a long name fits and nothing jumps as figures change. */
function showGraphs(ensembles) {
  const graphs = byId("graphs");
  const draw = () => patch(graphs, ensembles.map((each, place) => pipeline(each, graphs.clientWidth, nodeHeights[place] ?? MIN_NODE_HEIGHT)));
  draw();
  const measured = [...graphs.children].map((graph) => Math.max(...[...graph.querySelectorAll(".node")].map((node) => node.offsetHeight)));
  if (measured.every((height, place) => height === nodeHeights[place])) return;
  nodeHeights = measured;
  draw();
}

export function showRepository(repository) {
  shown = repository;
  const ensembles = repository?.models.filter((model) => model.steps.length) ?? [];
  byId("repository").hidden = !repository;
  byId("pipelines").hidden = !ensembles.length;
  showGraphs(ensembles);
  if (repository) patch(byId("models"), table(repository));
}

addEventListener("resize", () => {
  nodeHeights = [];
  showRepository(shown);
});
byId("graphs").onclick = byId("models").onclick = ({ target }) => {
  const key = target.closest("[data-key]")?.dataset.key;
  if (key) goToCharts(key);
};
