// One model's charts. The pointer or the arrow keys pick the moment whose figures they show.

import { byId, duration, html, number, offer, patch, percent, svg } from "./dom.js";
import { SILENCE, SPAN, subjects } from "./history.js";

// A chart's first line is its headline. A line with no colour has another scale, so only its figure is shown.
const line = (field, label, colour) => ({ field, label, colour });
const chart = (title, write, least, ...lines) => ({ title, write, least, lines });
const FIRST = (label) => [line("median", label, "violet"), line("slow", "p95", "rose")];
const REFUSED = line("refused", "refused/s, any model", "rose");
const QUEUE = chart("Queue", number, 4, line("waiting", "waiting", "amber"), line("running", "running", "teal"), REFUSED);
const CHARTS = {
  language: [
    chart("Throughput", number, 10, line("generated", "tokens/s", "teal"), line("prompt", "prompt tokens/s")),
    chart("Latency", duration, 0.01, ...FIRST("first token"), line("gap", "per token")),
    QUEUE,
    chart("Cache hits", percent, 1, line("hits", "of input", "green"), line("kv", "of KV in use", "blue")),
  ],
  encoder: [
    chart("Throughput", number, 10, line("prompt", "tokens/s", "teal")),
    chart("Latency", duration, 0.01, ...FIRST("median")),
    QUEUE,
  ],
  served: [
    chart("Throughput", number, 2, line("answered", "requests/s", "teal"), line("failed", "failed/s", "rose")),
    chart("Latency", duration, 0.01, line("whole", "mean", "violet"), line("queued", "of it waiting", "amber")),
    QUEUE,
    chart("Batches", number, 2, line("batch", "rows each", "blue")),
  ],
};
/** A chart shows at least this many seconds, and grows to the whole span. */
const SHORTEST = 30;
const charts = byId("charts");
let ago = 0;

/** Rounds up to 1, 2, 4, 6, 8, 10, 20 and so on. */
function ceiling(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 4, 6, 8, 10].find((step) => step * unit >= value * (1 - 1e-9));
}

/** Returns the stretches of points in which a field is known. */
function stretches(points, field) {
  const found = [];
  points.forEach((point, place) => {
    if (!Number.isFinite(point[field])) return;
    const before = points[place - 1];
    if (!Number.isFinite(before?.[field]) || point.time - before.time > SILENCE) found.push([]);
    found.at(-1).push(point);
  });
  return found;
}

const spanOf = (points) => Math.min(SPAN, Math.max(SHORTEST, points.at(-1).time - points[0].time));

function draw({ title, write, least, lines }, points, picked) {
  const drawn = lines.filter((each) => each.colour);
  const top = ceiling(Math.max(least, ...drawn.flatMap(({ field }) => points.map((point) => point[field] || 0))));
  const x = (point) => (100 - (100 * (points.at(-1).time - point.time)) / spanOf(points)).toFixed(2);
  const paths = drawn.map(({ field, colour }, place) => {
    const parts = stretches(points, field);
    const through = (part) => part.map((point) => `${x(point)},${(100 - (100 * point[field]) / top).toFixed(2)}`).join("L");
    const area = parts.map((part) => `M${x(part[0])},100L${through(part)}V100Z`).join("");
    return svg(
      "g",
      { class: colour },
      !place && svg("path", { class: "area", d: area }),
      svg("path", { class: "line", d: parts.map((part) => `M${through(part)}h0`).join("") }),
    );
  });
  const [first, ...others] = lines;
  const figure = ({ field, label, colour }) => [html("i", { class: `dot ${colour ?? "none"}` }), html("b", {}, write(picked[field])), " ", html("span", {}, label)];
  return html(
    "figure",
    { class: "chart" },
    html("figcaption", {}, title),
    html("p", { class: "headline" }, figure(first)),
    html(
      "div",
      { class: "plot" },
      html("span", {}, write(top)),
      svg(
        "svg",
        { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": true },
        svg("path", { class: "grid", d: "M0,0H100M0,50H100M0,100H100" }),
        paths.reverse(),
        ago > 0 && svg("path", { class: "cursor", d: `M${x(picked)},0V100` }),
      ),
    ),
    others.map((each) => html("p", {}, figure(each))),
  );
}

export function showActivity() {
  byId("activity").hidden = !subjects.size;
  if (!subjects.size) return;
  offer(byId("subject"), [...subjects].map(([key, { label }]) => [key, label]));
  const { kind, points } = subjects.get(byId("subject").value);
  const now = points.at(-1).time;
  ago = Math.max(0, Math.min(ago, now - points[0].time));
  const picked = points.findLast((point) => now - point.time >= ago - 0.5);
  byId("moment").textContent = ago ? `${number(Math.round(now - picked.time))} s ago` : `last ${number(spanOf(points))} s`;
  patch(charts, CHARTS[kind].map((each) => draw(each, points, picked)));
}

export function chartModel(key) {
  if (subjects.has(key)) byId("subject").value = key;
  showActivity();
}

export function goToCharts(key) {
  chartModel(key);
  byId("activity").scrollIntoView({ block: "nearest" });
}

function pick(seconds) {
  ago = seconds;
  showActivity();
}

byId("subject").onchange = showActivity;
charts.onpointerleave = charts.onblur = () => pick(0);
charts.onpointermove = ({ target, clientX }) => {
  const box = target.closest(".plot")?.getBoundingClientRect();
  pick(box ? ((box.right - clientX) / box.width) * spanOf(subjects.get(byId("subject").value).points) : 0);
};
charts.onkeydown = (event) => {
  const to = { ArrowLeft: ago + 1, ArrowRight: ago - 1, Home: SPAN, End: 0, Escape: 0 }[event.key];
  if (to === undefined) return;
  event.preventDefault();
  pick(to);
};
