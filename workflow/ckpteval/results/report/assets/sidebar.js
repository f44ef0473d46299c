// Choosing the runs and the metrics that the charts and tables show.

const MOST_LISTED = 200;

function sidebar() {
  const panels = [data.runs.length > 1 && runsPanel(), data.metrics.length > 1 && metricsPanel()];
  return panels.filter(Boolean);
}

/** In a narrow window, a panel starts folded, as it would push the charts out of sight. */
function panel(id, title, summary, ...children) {
  const heading = html("summary", {}, html("b", {}, title), live(soft(), summary));
  return html("details", { id, class: "card", open: !isNarrow() }, heading, children);
}

function checklist(key, items, entry) {
  return live(html("div", { class: "scroll checklist", "data-key": key }), () => {
    const [shown, more] = firstOf(key, items(), MOST_LISTED);
    return shown.length ? [shown.map(entry), more] : note("Nothing matches.");
  });
}

function runsPanel() {
  const found = () => data.runs.filter((run) => matches(run.name, view.findRuns));
  const entry = (run) => {
    const toggle = (on) => showRuns([run], on);
    const box = checkbox(`run ${run.name}`, nameLabel(run), () => isShown(run), toggle);
    return fill(box, highlighting(run), []);
  };
  return panel(
    "choose-runs",
    "Runs",
    () => `${shownRuns().length} of ${data.runs.length}`,
    data.runs.length > MANY_RUNS && field("findRuns", "Find runs"),
    live(controlRow(), () => [
      link("all runs", "All", () => showRuns(found(), true)),
      link("no runs", "None", () => showRuns(found(), false)),
      view.findRuns && link("only runs", "Only these", () => chooseRuns(found())),
    ]),
    checklist("run list", found, entry),
    (commonStart || commonEnd) && note(`Each name has the form ${commonStart}…${commonEnd}`),
  );
}

function metricsPanel() {
  const found = () => data.metrics.filter((metric) => matches(metric.name, view.findMetrics));
  const tick = (metrics, on) =>
    change({
      metrics: toggled(
        view.metrics,
        metrics.map((metric) => metric.name),
        on,
      ),
    });
  const entry = (metric) =>
    checkbox(
      `metric ${metric.name}`,
      metric.name,
      () => isAmong(view.metrics, metric.name),
      (on) => tick([metric], on),
    );
  return panel(
    "choose-metrics",
    "Metrics",
    () =>
      chosenMetrics().length
        ? `${chosenMetrics().length} of ${data.metrics.length}`
        : "one per task",
    data.metrics.length > 10 && field("findMetrics", "Find metrics"),
    controlRow(
      link("all metrics", "All", () => tick(found(), true)),
      link("no metrics", "One per task", () => change({ metrics: [] })),
    ),
    checklist("metric list", found, entry),
  );
}
