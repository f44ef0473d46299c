// What the charts draw: a line for each run, or for each setting with its seeds together.

const PALETTE = [
  "#2563c9",
  "#e8770e",
  "#1a9850",
  "#d1313d",
  "#8455c9",
  "#0e9fb0",
  "#d45aa5",
  "#8c5a3c",
  "#9a9a14",
  "#3b4a63",
];
const MUTED = "#c3c9d3";
const MOST_BANDS = 10;

const settings = groupBy(data.runs, (run) => run.setting);
const hasSeeds = settings.size < data.runs.length;
const ranking = data.metrics.find((metric) => metric.name === data.rankedBy);

for (const metric of data.metrics) {
  metric.byRun = new Map(metric.curves.map((curve) => [curve.run, curve]));
}

/** The settings' names, the one with the best mean first. */
const settingNames = [...settings.keys()].sort((a, b) => {
  const score = (name) => (ranking?.sign ?? 0) * number(settings.get(name)[0].best?.mean);
  return Number.isNaN(score(a)) - Number.isNaN(score(b)) || score(b) - score(a) || 0;
});

const view = {
  bySetting: hasSeeds && data.runs.length > PALETTE.length,
  logSteps: false,
  hiddenRuns: new Set(),
  hiddenSettings: new Set(),
  names: () => (view.bySetting ? settingNames : data.runs.map((run) => run.name)),
  hidden: () => (view.bySetting ? view.hiddenSettings : view.hiddenRuns),
  shown: () => view.names().filter((name) => !view.hidden().has(name)),
};

/** Colours are fixed while there are enough. Otherwise they go to the best of those shown. */
function colours() {
  const names = view.names().length <= PALETTE.length ? view.names() : view.shown();
  return new Map(names.slice(0, PALETTE.length).map((name, i) => [name, PALETTE[i]]));
}

function seriesOf(metric) {
  const colourOf = colours();
  return view.shown().flatMap((name) => {
    const runs = view.bySetting ? settings.get(name).map((run) => run.name) : [name];
    const curves = runs.map((run) => metric.byRun.get(run)).filter(Boolean);
    const colour = colourOf.get(name) ?? MUTED;
    const means = curves.length > 1 ? meanOf(curves) : [];
    const steps = new Set(curves.flatMap((curve) => curve.steps));
    if (means.length && 2 * means.length >= steps.size) return [{ name, colour, points: means }];
    // One seed; or several with few steps in common, as in a task that runs only at the best.
    return curves.map((curve) => ({ name, colour, points: pointsOf(curve), best: curve.best }));
  });
}

function pointsOf(curve) {
  return curve.steps.map((step, i) => ({
    step,
    value: number(curve.values[i]),
    low: number(curve.lows?.[i]),
    high: number(curve.highs?.[i]),
  }));
}

/** Only at steps that every seed has, or the mean would jump where one of them ends. */
function meanOf(curves) {
  const average = (values, n) => values.reduce((a, b) => a + b, 0) / n;
  const byStep = groupBy(curves.flatMap(pointsOf), (point) => point.step);
  return [...byStep]
    .filter(([, points]) => points.length === curves.length)
    .map(([step, points]) => {
      const value = average(
        points.map((point) => point.value),
        points.length,
      );
      const squares = points.map((point) => (point.value - value) ** 2);
      const std = Math.sqrt(average(squares, points.length - 1));
      return { step, value, low: value - std, high: value + std, std };
    });
}
