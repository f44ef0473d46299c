// The table of runs: their arguments, and their metrics at one checkpoint.

const METRICS_AT_FIRST = 60;

function showsBest() {
  return view.at !== "latest" && Boolean(ranking);
}

function checkpointShown() {
  return `each run's ${showsBest() ? "best" : "latest"} checkpoint`;
}

function stepShown(run) {
  return showsBest() ? run.best?.step : run.lastStep;
}

/** A run's estimate at its best or latest step, or the mean of those over a setting's seeds. */
function groupEstimate(metric, { runs }) {
  const found = runs.map((run) => estimateOf(metric, run, stepShown(run))).filter(Boolean);
  if (runs.length === 1 || !found.length) return found[0];
  return { ...spreadOf(found.map((each) => each.value)), seeds: found.length };
}

function checkpointButtons(key) {
  const choose = (at) => change({ at });
  const control = buttons(
    "Checkpoint",
    plainOptions(["best", "latest"]),
    showsBest() ? "best" : "latest",
    choose,
    key,
  );
  return ranking && labelled("Checkpoint", control);
}

function runsSection() {
  if (!data.runs.length) return [];
  return [
    heading(
      "Runs",
      live(html("div"), () => checkpointButtons("runs at")),
    ),
    live(note(), () => [
      `The metrics at ${checkpointShown()}`,
      data.arguments.length ? ", and the arguments in which the runs differ." : ".",
      !view.printing && " Click a header to sort.",
      view.merge && hasSeeds && " n is the number of seeds in a mean.",
    ]),
    live(html("div"), runsTable, { slow: true }),
  ];
}

/** A column with each value that a group's runs have for one argument. */
function argumentColumn(title, index) {
  const value = ({ runs }) => {
    const all = runs.map((run) => run.arguments[index]);
    const values = [...new Set(all)].filter((each) => !isBlank(each));
    return values.length > 1 ? values.sort(collator.compare).join(", ") : values[0];
  };
  const isNumeric = data.runs.every((run) => typeof (run.arguments[index] ?? 0) === "number");
  return { title, value, style: isNumeric ? "number" : "wrap short" };
}

/** A column with the place of the shown checkpoint on an axis, or the range over a group's. */
function placeColumn(title, axis, write) {
  const ends = ({ runs }) =>
    extent(runs.map((run) => placeOf(run, stepShown(run), axis))).filter(isFinite);
  const show = (group) => [...new Set(ends(group).map(write))].join("–");
  return numberColumn(title, (group) => ends(group)[0], { show });
}

function runsTable() {
  const rows = shownGroups();
  if (!rows.length) return note("No run is chosen.");
  const [metrics, more] = firstOf("columns", shownMetrics(), METRICS_AT_FIRST);
  const metricColumn = (metric) =>
    estimateColumn(metric.name, metric, (group) => groupEstimate(metric, group), {
      label: [soft(`${metric.task}/`), html("br"), metric.metric],
      style: metric === ranking ? "number strong" : "number",
    });
  const columns = [
    { ...nameColumn("Run"), show: groupLabel },
    metrics.includes(ranking) && metricColumn(ranking),
    placeColumn("Step", "step", String),
    axes.includes("tokens") && placeColumn("Tokens", "tokens", (place) => compact(place, 3)),
    ...data.arguments.map(argumentColumn),
    ...metrics.filter((metric) => metric !== ranking).map(metricColumn),
  ];
  return [table("runs", columns, rows, 15), more && note("Metrics: ", more)];
}
