// A chart, with the controls that choose its metric and its scale.

const MARGIN = { top: 12, right: 18, bottom: 38, left: 50 };
const SIZES_ON_PAPER = { wide: [680, 250], usual: [330, 210] };
const LOG_ABOVE = 200; // a ratio of largest to smallest, as from an untrained model's perplexity
const MOST_THICK_POINTS = 1500; // a browser draws lines of one pixel much faster
const LETTERS_IN_TABS = 32; // more would not fit on one line

/** The least and the greatest value of any run or reference, so that no choice changes them. */
function rangeOf(metric) {
  const lines = [...metric.curves, ...metric.references];
  return (metric.range ??= extent(lines.flatMap((line) => line.values).map(number)));
}

function isOnLogScale(metric) {
  const [least, most] = rangeOf(metric);
  const suitsLog = most / least > LOG_ABOVE && metric.sign !== 1;
  return least > 0 && suitsLog !== view.flipY.includes(metric.name);
}

function frameOf(metric, series, levels, [width, height]) {
  const axis = shownAxis();
  const { top, left } = MARGIN;
  const edges = { top, left, right: width - MARGIN.right, bottom: height - MARGIN.bottom };
  // The axis spans the whole runs, so that a task that ran on a few steps shows which.
  const endsOf = (run) => [run.firstStep, run.lastStep].map((step) => placeOf(run, step, axis));
  const places = series.flatMap(({ points, gaps, runs }) => [
    ...extent(points.map((point) => point.x)),
    points.find((point) => point.x > 0)?.x, // where a log scale starts
    ...gaps.flatMap((gap) => [gap.x, gap.end]),
    ...(points.length ? runs.flatMap(endsOf) : []),
  ]);
  const zoom = [view.from, view.to].map(parseCompact);
  const x = horizontalScale(places, zoom, edges, { isLog: view.logX, isWhole: axis !== "epoch" });
  const shown = series.map(({ points }) =>
    points.filter((point) => x.has(point.x) && isFinite(point.value)),
  );
  if (!shown.some((points) => points.length)) return null;
  const ends = (key) => shown.flatMap((points) => extent(points.map((point) => point[key])));
  const values = [...ends("value"), ...levels.map((each) => each.value)];
  const bands = series.length > MOST_BANDS ? [] : [...ends("low"), ...ends("high")];
  return { ...edges, x, y: verticalScale(values, bands, edges, isOnLogScale(metric)) };
}

/** What the chart cannot draw. */
function omissionsOf(series) {
  const isInfinite = (point) => Math.abs(point.value) === Infinity;
  const infinite = sum(series.map((each) => each.points.filter(isInfinite).length));
  const unplaced = series.filter((each) => each.isUnplaced).length;
  const texts = [
    infinite && `${infinite} infinite`,
    unplaced && `${shownAxis()} unknown for ${count(unplaced, "line")}`,
  ];
  return texts.filter(Boolean).join(", ");
}

function plotOf(metric, [width, height]) {
  const axis = shownAxis();
  const series = seriesOf(metric, axis).filter(
    (each) => each.isUnplaced || each.points.length || each.gaps.length,
  );
  const references = metric.references.map((each) => ({ ...each, ...estimateAt(each, 0) }));
  const levels = references.filter((each) => Number.isFinite(each.value));
  const frame = frameOf(metric, series, levels, [width, height]);
  const omissions = omissionsOf(series);
  if (!frame) return note(omissions ? `No value to draw: ${omissions}.` : "No value to draw.");
  for (const each of series) {
    for (const gap of each.gaps) gap.height = heightOfGap(gap, each, frame);
  }
  const isCrowded = series.length > MOST_BANDS;
  const isDense = sum(series.map((each) => each.points.length)) > MOST_THICK_POINTS;
  const image = svg(
    "svg",
    {
      viewBox: `0 0 ${width} ${height}`,
      class: `${isCrowded ? "crowded" : ""} ${isDense ? "dense" : ""}`,
      role: "img",
      "aria-label": `${metric.name} by ${axis}. The arrow keys read its values.`,
    },
    drawAxes(frame, axis),
    // The best run is drawn last, on top of the others.
    clipped(
      frame,
      series.toReversed().map((each) => drawSeries(each, frame, isCrowded)),
    ),
    levels.map((each, index) => drawReference(each, index, frame)),
    omissions && drawText(omissions, width, height - 6, "end"),
  );
  makeReadable(image, series, frame, axis);
  makeZoomable(image, frame, axis);
  return image;
}

/** The controls that choose among a task's metrics, and among the categories of one. */
function metricChoices(metrics, shown) {
  const { task } = shown;
  const choose = (name) => {
    const others = toggled(
      view.tabs,
      metrics.map((metric) => metric.name),
      false,
    );
    change({ tabs: toggled(others, [name], name !== metrics[0].name) });
  };
  const whole = shown.whole ?? shown;
  const tabs = metrics.filter((metric) => !metric.whole).map(({ name, metric }) => [name, metric]);
  const categories = metrics.filter((metric) => metric.whole === whole);
  const options = [
    [whole.name, "all categories"],
    ...categories.map((each) => [each.name, each.category]),
  ];
  const control = sum(tabs.map(([, label]) => label.length + 3)) > LETTERS_IN_TABS ? menu : buttons;
  return [
    tabs.length > 1 && control(`Metric of ${task}`, tabs, whole.name, choose),
    categories.length > 0 && menu(`Category of ${task}`, options, shown.name, choose),
  ];
}

/** One chart for these metrics, which are all of one task. It shows one of them at a time. */
function chartOf(metrics, isWide) {
  const figure = html("figure", { class: isWide ? "card wide" : "card" });
  return live(figure, () => {
    const metric = metrics.find((each) => view.tabs.includes(each.name)) ?? metrics[0];
    const flip = () =>
      change({ flipY: toggled(view.flipY, [metric.name], !view.flipY.includes(metric.name)) });
    const area = html("div", { class: "plot" });
    const draw = () => {
      if (view.printing) return plotOf(metric, SIZES_ON_PAPER[isWide ? "wide" : "usual"]);
      return view.width > 0 && plotOf(metric, [area.clientWidth, area.clientHeight]);
    };
    figure.dataset.metric = metric.name;
    const caption = html(
      "figcaption",
      {},
      html("h3", {}, metric.name, metric.name === data.primary && tag("primary", "accent")),
      rangeOf(metric)[0] > 0 &&
        checkbox(`log ${metric.name}`, "log", () => isOnLogScale(metric), flip),
      note(directionOf(metric), metric.formula && ` · ${metric.formula}`),
      metrics.length > 1 && controlRow(metricChoices(metrics, metric)),
    );
    return [caption, live(area, draw, { slow: true, measures: true })];
  });
}
