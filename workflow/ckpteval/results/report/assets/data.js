// The report's data, linked up once. Nothing here depends on the view.

const data = JSON.parse(document.getElementById("data").textContent);
const excerpts = JSON.parse(document.getElementById("excerpts").textContent);

const runsByName = new Map(data.runs.map((run) => [run.name, run]));
const metricsByName = new Map(data.metrics.map((metric) => [metric.name, metric]));
const metricsByTask = Map.groupBy(data.metrics, (metric) => metric.task);
const settings = Map.groupBy(data.runs, (run) => run.setting);
const hasSeeds = settings.size < data.runs.length;
/** The metric that ranks the runs. */
const ranking = metricsByName.get(data.rankedBy);
const axes = ["step", "epoch", "tokens"].filter(
  (axis) => axis === "step" || data.runs.some((run) => run.axes[axis]),
);
const gapsByRun = Map.groupBy(data.gaps, (gap) => gap.run);

for (const run of data.runs) [run.firstStep, run.lastStep] = [Infinity, -Infinity];
for (const metric of data.metrics) {
  metric.byRun = new Map(metric.curves.map((curve) => [data.runs[curve.run], curve]));
  // For the metric of one category, this is the metric of all the task's examples.
  metric.whole = metricsByName.get(metric.categoryOf);
  for (const [run, { steps }] of metric.byRun) {
    run.firstStep = Math.min(run.firstStep, steps[0]);
    run.lastStep = Math.max(run.lastStep, steps.at(-1));
  }
}

/** The estimate at this index of a curve. */
function estimateAt(curve, index) {
  return {
    step: curve.steps[index],
    value: number(curve.values[index]),
    low: number(curve.lows?.[index]),
    high: number(curve.highs?.[index]),
  };
}

function estimateOf(metric, run, step) {
  const curve = metric.byRun.get(run);
  const index = curve ? curve.steps.indexOf(step) : -1;
  return index < 0 ? null : estimateAt(curve, index);
}

/** Where a run's step lies on an axis. It is NaN if the trainer did not record that. */
function placeOf(run, step, axis) {
  if (axis === "step") return step;
  run.indices ??= new Map(run.axes.step?.map((each, index) => [each, index]));
  return number(run.axes[axis]?.[run.indices.get(step)]);
}

/** As `placeOf`, but a step that was never whole is placed in proportion to the nearest known. */
function likelyPlaceOf(run, step, axis) {
  const place = placeOf(run, step, axis);
  if (!Number.isNaN(place)) return place;
  const known = (run.axes.step ?? []).filter((each) => each && placeOf(run, each, axis) >= 0);
  const nearest = leastBy(known, (each) => Math.abs(each - step));
  return (placeOf(run, nearest, axis) * step) / nearest;
}

function directionOf(metric) {
  if (!metric.sign) return "direction unknown";
  const better = metric.sign > 0 ? "higher" : "lower";
  return `${better} is better${metric.inferred ? ", by its name" : ""}`;
}
