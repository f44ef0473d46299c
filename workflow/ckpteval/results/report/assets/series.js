// What a chart draws: a series for each run, or for each setting with its seeds merged.
// A series has `points`, `gaps` where results are missing, and `lines`, which join its points.

const MOST_LINES = 100;

/** More lines could not be told apart, and would make every click slow. The best come first. */
function drawnGroups() {
  return shownGroups().slice(0, MOST_LINES);
}

/** Most clicks change one line at most, so each metric keeps the series that it last drew. */
function seriesOf(metric, axis) {
  const known = metric.series ?? new Map();
  const entry = (group) => {
    const key = JSON.stringify([axis, ...group.runs.map((run) => run.name)]);
    return [key, known.get(key) ?? buildSeries(metric, group, axis)];
  };
  metric.series = new Map(drawnGroups().map(entry));
  return [...metric.series.values()];
}

function buildSeries(metric, group, axis) {
  const runs = group.runs.filter((run) => metric.byRun.has(run));
  const gaps = group.runs.flatMap((run) => gapsOf(run, metric, axis));
  const isAlone = group.runs.length === 1 && runs.length === 1;
  const every = isAlone ? pointsOf(metric, runs[0], axis) : meansOf(metric, runs, axis);
  const points = every.filter((point) => !Number.isNaN(point.x));
  const best = isAlone ? metric.byRun.get(runs[0]).best : null;
  const lines = linesOf(points, gaps, group.runs);
  return { ...group, points, gaps, lines, best, isUnplaced: points.length < every.length };
}

function pointsOf(metric, run, axis) {
  const [curve, runs] = [metric.byRun.get(run), [run]];
  return curve.steps.map((_, index) => {
    const { step, value, low, high } = estimateAt(curve, index);
    return { step, value, low, high, x: placeOf(run, step, axis), runs };
  });
}

function gapsOf(run, metric, axis) {
  const own = (gapsByRun.get(run.name) ?? []).filter((gap) => metric.needs.includes(gap.task));
  const placed = (gap) => {
    const [x, end] = [gap.first, gap.last].map((step) => likelyPlaceOf(run, step, axis));
    return { ...gap, step: gap.first, x, end };
  };
  return own.map(placed).filter((gap) => !Number.isNaN(gap.x));
}

/** The mean at each step over the seeds that have it. Each point says which `runs` those are. */
function meansOf(metric, runs, axis) {
  const shared = (run) => {
    const unshared = new Set(metric.byRun.get(run).unshared);
    return pointsOf(metric, run, axis).filter((point) => !unshared.has(point.step));
  };
  const mean = ([step, points]) => {
    if (points.length === 1) return points[0];
    const { value, std, low, high } = spreadOf(points.map((point) => point.value));
    const x = spreadOf(points.map((point) => point.x)).value;
    return { step, value, low, high, x, runs: points.map((point) => point.runs[0]), std };
  };
  const byStep = Map.groupBy(runs.flatMap(shared), (point) => point.step);
  return [...byStep].map(mean).sort((a, b) => a.step - b.step);
}

/**
 * A line joins only means of the same seeds, since it would jump where one of them ends.
 * It stops at a gap and at an infinite value. A line that takes over from one with other seeds
 * `follows` that line's last point.
 */
function linesOf(points, gaps, runs) {
  const lines = [];
  const lineOfRun = new Map();
  const ahead = gaps.toSorted((a, b) => b.first - a.first);
  let whole = null;
  for (const point of points) {
    while (ahead.at(-1)?.first <= point.step) {
      lineOfRun.delete(runsByName.get(ahead.pop().run));
      whole = null;
    }
    const [seeds, isWhole] = [point.runs.length, point.runs.length === runs.length];
    const earlier = point.runs.map((run) => lineOfRun.get(run));
    const goesOn = earlier.every((each) => each === earlier[0] && each?.seeds === seeds);
    let line = isWhole ? whole : goesOn && earlier[0];
    if (!Number.isFinite(point.value)) line = null;
    else if (line) line.points.push(point);
    else lines.push((line = { points: [point], seeds, isWhole, before: earlier.find(Boolean) }));
    if (isWhole) whole = line;
    for (const run of point.runs) lineOfRun.set(run, line);
  }
  for (const line of lines) {
    const last = line.before?.points.at(-1);
    if (last?.step < line.points[0].step) line.follows = last;
  }
  return lines;
}

/** Says how many of a setting's seeds a mean has, and which if it is only one. */
function seedsOf(point, series) {
  if (series.runs.length === 1) return "";
  if (point.runs.length === series.runs.length) return count(point.runs.length, "seed");
  const which = point.runs.length === 1 ? `: ${shortName(point.runs[0].name)}` : "";
  return `${point.runs.length} of ${series.runs.length} seeds${which}`;
}
