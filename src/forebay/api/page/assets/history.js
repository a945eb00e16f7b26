// Rates and quantiles of the last two minutes, from differences between statuses. The server keeps no history.

export const SPAN = 120;
/** After a silence of this many seconds, lines break, and differences start afresh. */
export const SILENCE = 8;
/** How many statuses a rate spans, and how many a mean or a quantile spans. */
const RATE = 4;
const MEAN = 10;

/** Maps each model's key to its `label`, `kind`, last `readings`, and `points`. */
export const subjects = new Map();
export const keyOf = (name, version) => JSON.stringify([name, version]);
export const generates = (task) => task === "chat" || task === "completion";

/** A quantile of what a histogram counted between two readings, interpolated within its bucket. */
export function quantile(share, before, after) {
  const counts = after.map(([, count], place) => count - before[place][1]);
  const rank = share * counts.at(-1);
  if (!(rank > 0)) return NaN;
  const place = counts.findIndex((count) => count >= rank);
  const [low, below] = place ? [after[place - 1][0], counts[place - 1]] : [0, 0];
  return low + (((after[place][0] ?? low) - low) * (rank - below)) / (counts[place] - below);
}

function derive(kind, readings) {
  const [now, lately, first] = [readings.at(-1), readings.at(-RATE) ?? readings[0], readings[0]];
  const rate = (name) => (now[name] - lately[name]) / (now.clock - lately.clock);
  const mean = (sum, count) => (now[sum] - first[sum]) / (now[count] - first[count]);
  const within = (share, name) => quantile(share, first[name], now[name]);
  const queue = { running: now.running, waiting: now.waiting, refused: rate("refused") };
  if (kind === "served") {
    const times = { whole: mean("seconds", "answered"), queued: mean("queue_seconds", "answered") };
    return { ...queue, ...times, answered: rate("answered"), failed: rate("failed"), batch: mean("rows", "executions") };
  }
  return {
    ...queue,
    generated: rate("generated_tokens"),
    prompt: rate("prompt_tokens"),
    median: within(0.5, "first_token"),
    slow: within(0.95, "first_token"),
    gap: within(0.5, "between_tokens"),
    hits: mean("cached_tokens", "queried_tokens"),
    kv: now.kv_usage,
  };
}

export function record({ clock, refused, languages, repository }) {
  const time = performance.now() / 1000;
  const served = (repository?.models ?? []).toSorted((a, b) => b.steps.length - a.steps.length); // Pipelines come first.
  const present = [
    ...languages.map((model) => [model, generates(model.task) ? "language" : "encoder", model.name]),
    ...served.map((model) => [model, "served", `${model.name} v${model.version}`]),
  ];
  const known = new Map(subjects);
  subjects.clear();
  for (const [model, kind, label] of present) {
    const key = keyOf(model.name, model.version);
    const { readings = [], points = [] } = known.get(key) ?? {};
    const last = readings.at(-1);
    const restarted = ["prompt_tokens", "generated_tokens", "answered", "failed"].some((name) => model[name] < last?.[name]);
    const unbroken = last && !restarted && clock > last.clock && clock - last.clock < SILENCE;
    const kept = [...(unbroken ? readings.slice(1 - MEAN) : []), { ...model, clock, refused }];
    const recent = points.filter((point) => time - point.time <= SPAN);
    subjects.set(key, { label, kind, readings: kept, points: [...recent, { time, ...derive(kind, kept) }] });
  }
}
