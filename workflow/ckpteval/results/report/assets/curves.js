// The section of charts, and its controls.

const CHARTS_AT_FIRST = 25;
const MOST_IN_LEGEND = 24;

function curvesSection() {
  if (!data.metrics.length) return [];
  return [
    heading(
      "Curves",
      hasSeeds && viewCheckbox("merge", "Merge seeds"),
      viewCheckbox("logX", "Log x axis"),
      axes.length > 1 && live(html("div"), axisButtons),
      zoomFields(),
    ),
    live(html("div", { class: "legend" }), legend),
    live(html("div"), charts),
    live(note(), explainCurves),
  ];
}

function axisButtons() {
  const choose = (x) => change({ x, from: "", to: "" });
  return buttons("x axis", plainOptions(axes), shownAxis(), choose);
}

function zoomFields() {
  const bound = (key) => field(key, key, { type: "text", size: 5 });
  const reset = () => change({ from: "", to: "" });
  return labelled("Zoom", [
    bound("from"),
    bound("to"),
    live(html("span"), () => (view.from || view.to) && link("reset zoom", "Reset", reset)),
  ]);
}

/** The list of runs is the legend, unless it is out of sight or its runs are merged. */
function legend() {
  if (!(view.merge && hasSeeds) && !view.printing && !isNarrow()) return [];
  const entry = (group) => html("span", highlighting(group.runs[0]), groupLabel(group));
  const most = view.printing ? Infinity : isNarrow() ? MOST_IN_LEGEND / 3 : MOST_IN_LEGEND;
  const [shown, more] = firstOf("legend", drawnGroups(), most);
  return [shown.map(entry), more];
}

/** A chart for each ticked metric. If none is ticked, a task's metrics share one chart. */
function charts() {
  const chosen = chosenMetrics().map((metric) => [metric]);
  const every = chosen.length ? chosen : [...metricsByTask.values()];
  const [shown, more] = firstOf("charts", every, CHARTS_AT_FIRST);
  const isWide = (metrics) => shown.length === 1 || (shown.length > 2 && metrics[0] === ranking);
  return [
    html(
      "div",
      { id: "charts" },
      shown.map((each) => chartOf(each, isWide(each))),
    ),
    more,
  ];
}

function explainCurves() {
  return [
    view.merge && hasSeeds
      ? "A line is the mean over a setting's seeds, and its band is one standard deviation. " +
        "Dashes and hollow dots mark means of fewer seeds."
      : "A band is the 95% interval over the examples, and a ring marks a run's best step.",
    shownGroups().length > MOST_LINES &&
      ` The charts draw the best ${MOST_LINES} of the ${grouped(shownGroups().length)} chosen lines.`,
    data.gaps.length > 0 && " A cross marks a missing result.",
    !view.printing && shownGroups().length > MOST_BANDS && " Point at a line to see its band.",
    !view.printing && !isNarrow() && " Drag to zoom.",
    data.thinnedTo &&
      ` Long curves are thinned to about ${data.thinnedTo} points, with their peaks and dips;` +
        " metrics.csv has all.",
    data.metricsLeftOut > 0 &&
      ` Only metrics.csv has ${count(data.metricsLeftOut, "more metric")}.`,
  ];
}
