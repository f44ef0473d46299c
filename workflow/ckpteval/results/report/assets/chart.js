// One metric's chart, and what hovering over it shows.

const MARGIN = { top: 12, right: 14, bottom: 36, left: 50 };
const MOST_MARKERS = 30;
const MOST_IN_TOOLTIP = 10;
const LOG_ABOVE = 200; // a ratio of largest to smallest, as from an untrained model's perplexity
const tooltip = document.getElementById("tooltip");

function linearTicks(low, high, most, smallest = 0) {
  const rough = Math.max(smallest, (high - low) / most);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = [1, 2, 5, 10].find((factor) => factor * power >= rough) * power;
  const first = Math.ceil(low / gap);
  const length = Math.floor(high / gap + 1e-9) - first + 1;
  return Array.from({ length: Math.min(length, 20) }, (_, i) => (first + i) * gap);
}

function logTicks(low, high, most, smallest) {
  if (high / low < 5) return linearTicks(low, high, most, smallest);
  const powers = linearTicks(Math.log10(low) - 1, Math.log10(high), most + 1, 1);
  const within = (factors) =>
    powers
      .flatMap((power) => factors.map((factor) => factor * 10 ** power))
      .filter((tick) => tick >= low * 0.9999 && tick <= high * 1.0001);
  const candidates =
    high / low < 1e4
      ? [
          [1, 2, 5],
          [1, 3],
        ].map(within)
      : [];
  return candidates.find((ticks) => ticks.length <= most + 1) ?? within([1]);
}

function tickLabel(tick) {
  const value = Number(tick.toPrecision(10));
  const size = Math.abs(value);
  if (size >= 1e9 || (size > 0 && size < 1e-3)) return value.toExponential().replace("+", "");
  if (size >= 1e6 && size % 1e4 === 0) return `${value / 1e6}M`;
  return size >= 1e3 && size % 100 === 0 ? `${value / 1e3}k` : String(value);
}

function stepScale(steps, [left, right]) {
  const [first, last] = extent(steps);
  const most = Math.floor((right - left) / 48);
  const [smallest] = extent(steps.filter((step) => step > 0));
  if (first === last) return { at: () => (left + right) / 2, ticks: [first] };
  if (!view.logSteps) {
    const at = (step) => left + ((step - first) / (last - first)) * (right - left);
    return { at, ticks: linearTicks(first, last, most, 1) };
  }
  // Step 0 has no logarithm, so it is drawn a little before the first step that has.
  const zero = Math.log(smallest) - Math.max(0.5, Math.log(last / smallest) / 8);
  const log = (step) => (step > 0 ? Math.log(step) : zero);
  const at = (step) =>
    left + ((log(step) - log(first)) / (log(last) - log(first))) * (right - left);
  return { at, ticks: [...(first === 0 ? [0] : []), ...logTicks(smallest, last, most, 1)] };
}

/** It fits the values, and their bands as far as that does not flatten the curves. */
function valueScale(values, edges, logarithmic, [bottom, top]) {
  const [forward, back] = logarithmic ? [Math.log, Math.exp] : [(x) => x, (x) => x];
  const [least, most] = extent(values.map(forward));
  const flat = most - least <= 1e-9 * Math.abs(most);
  const reach = flat ? Math.abs(most) || 1 : most - least;
  const [lowest, highest] = extent([least, most, ...edges.map(forward)]);
  let [low, high] = [Math.max(lowest, least - reach), Math.min(highest, most + reach)];
  const padding = 0.05 * Math.max(high - low, flat ? reach : 0);
  [low, high] = [low - padding, Math.min(high + padding, forward(Number.MAX_VALUE))];
  const at = (value) => {
    const share = logarithmic && value <= 0 ? 0 : (forward(value) - low) / (high - low);
    return bottom + Math.min(1, Math.max(0, share)) * (top - bottom);
  };
  return { at, ticks: (logarithmic ? logTicks : linearTicks)(back(low), back(high), 6, 0) };
}

/** The stretches of consecutive points that can be drawn. */
function stretches(points, drawable) {
  const found = [[]];
  for (const point of points) drawable(point) ? found.at(-1).push(point) : found.push([]);
  return found.filter((stretch) => stretch.length);
}

function drawSeries({ name, colour, points, best }, x, y) {
  const place = (step, value) => `${x.at(step).toFixed(1)},${y.at(value).toFixed(1)}`;
  const path = (stretch, key) => stretch.map((point) => place(point.step, point[key])).join("L");
  const dot = (point, attributes) =>
    svg("circle", { cx: x.at(point.step), cy: y.at(point.value), ...attributes });
  const lines = stretches(points, (point) => Number.isFinite(point.value));
  const bands = stretches(points, (point) => Number.isFinite(point.low + point.value));
  const outline = (band) => `M${path(band, "low")}L${path([...band].reverse(), "high")}Z`;
  const marked = colour !== MUTED && points.length <= MOST_MARKERS;
  const dots = lines.filter((line) => marked || line.length === 1).flat();
  const top = points.find((point) => point.step === best && Number.isFinite(point.value));
  const bar = points.length === 1 && { stroke: colour, "stroke-width": 8 };
  return svg(
    "g",
    { class: colour === MUTED ? "series muted" : "series", "data-name": name },
    svg("path", { class: "band", fill: colour, d: bands.map(outline).join(""), ...bar }),
    svg("path", {
      class: "line",
      stroke: colour,
      d: lines.map((l) => `M${path(l, "value")}`).join(""),
    }),
    dots.map((point) => dot(point, { r: 2.2, fill: colour })),
    top && dot(top, { class: "best", r: 3.6, stroke: colour }),
  );
}

function drawAxes(x, y, [left, right], [bottom]) {
  const level = (height, kind) =>
    svg("line", { class: kind, x1: left, x2: right, y1: height, y2: height });
  const text = (label, across, down, anchor) =>
    svg("text", { x: across, y: down, "text-anchor": anchor }, label);
  return [
    y.ticks.map((tick) => level(y.at(tick), "grid")),
    y.ticks.map((tick) => text(tickLabel(tick), left - 7, y.at(tick) + 4, "end")),
    level(bottom, "axis"),
    x.ticks.map((t) =>
      svg("line", { class: "axis", x1: x.at(t), x2: x.at(t), y1: bottom, y2: bottom + 4 }),
    ),
    x.ticks.map((tick) => text(tickLabel(tick), x.at(tick), bottom + 16, "middle")),
    text("step", (left + right) / 2, bottom + 31, "middle"),
  ].flat();
}

function drawReference({ name, value }, index, y, [left, right]) {
  const height = y.at(value);
  const [across, anchor] = index % 2 ? [left + 4, "start"] : [right, "end"];
  return svg(
    "g",
    { class: "reference" },
    svg("line", { x1: left, x2: right, y1: height, y2: height }),
    svg("text", { x: across, y: height - 4, "text-anchor": anchor }, name),
  );
}

function highlight(root, name) {
  for (const each of root.querySelectorAll(".series")) {
    each.classList.toggle("focus", each.dataset.name === name);
  }
  root.classList.toggle("focused", name != null);
}

function showTooltip(event, series, nearest) {
  const step = nearest.point.step;
  const distance = (row) => Math.abs(row.point.value - nearest.point.value) || 0;
  const rows = series
    .map((each) => ({ each, point: each.points.find((point) => point.step === step) }))
    .filter((row) => row.point)
    .sort(
      (a, b) => (b.each === nearest.each) - (a.each === nearest.each) || distance(a) - distance(b),
    )
    .slice(0, MOST_IN_TOOLTIP)
    .sort((a, b) => b.point.value - a.point.value)
    .map(({ each, point }) =>
      html(
        "tr",
        { class: each === nearest.each && "nearest" },
        html("td", {}, swatch(each.colour), each.name),
        html("td", { class: "number" }, format(point.value)),
        html(
          "td",
          { class: "soft" },
          point.std >= 0 ? `± ${format(point.std, 2)}` : interval(point.low, point.high),
        ),
      ),
    );
  put(tooltip, html("table", {}, html("tr", {}, html("th", {}, `step ${step}`)), rows));
  tooltip.hidden = false;
  const fits = event.clientX + tooltip.offsetWidth + 30 < innerWidth;
  tooltip.style.left = `${Math.max(0, event.clientX + (fits ? 16 : -16 - tooltip.offsetWidth))}px`;
  tooltip.style.top = `${Math.min(event.clientY + 12, innerHeight - tooltip.offsetHeight - 8)}px`;
}

function followPointer(image, series, x, y, [bottom, top]) {
  const cursor = image.appendChild(
    svg("line", { class: "cursor", y1: top, y2: bottom, hidden: "" }),
  );
  image.addEventListener("pointermove", (event) => {
    const box = image.getBoundingClientRect();
    let nearest = { distance: Infinity };
    for (const each of series) {
      for (const point of each.points) {
        const across = 5 * (x.at(point.step) - event.clientX + box.left);
        const distance = Math.hypot(across, y.at(point.value) - event.clientY + box.top);
        if (distance < nearest.distance) nearest = { distance, each, point };
      }
    }
    if (!nearest.point) return;
    fill(cursor, { x1: x.at(nearest.point.step), x2: x.at(nearest.point.step) }, []);
    cursor.removeAttribute("hidden");
    highlight(image, nearest.each.name);
    showTooltip(event, series, nearest);
  });
  image.addEventListener("pointerleave", () => {
    cursor.setAttribute("hidden", "");
    highlight(image, null);
    tooltip.hidden = true;
  });
}

function drawChart(area, metric, logValues) {
  const series = seriesOf(metric);
  const points = series.flatMap((each) => each.points);
  const values = points.map((point) => point.value).filter(Number.isFinite);
  if (!values.length)
    return put(area, note(points.length ? "No value is finite." : "Nothing to show."));
  const [width, height] = [area.clientWidth, area.clientHeight];
  const across = [MARGIN.left, width - MARGIN.right];
  const down = [height - MARGIN.bottom, MARGIN.top];
  const levels = metric.references.filter((each) => Number.isFinite(each.value));
  const crowded = series.length > MOST_BANDS;
  const edges = crowded ? [] : points.flatMap((point) => [point.low, point.high]);
  const x = stepScale(
    points.map((point) => point.step),
    across,
  );
  const y = valueScale([...values, ...levels.map((each) => each.value)], edges, logValues, down);
  const infinite = points.filter((point) => Math.abs(point.value) === Infinity).length;
  const image = svg(
    "svg",
    {
      width,
      height,
      class: crowded && "crowded",
      role: "img",
      "aria-label": `${metric.name} by step`,
    },
    drawAxes(x, y, across, down),
    [...series].reverse().map((each) => drawSeries(each, x, y)),
    levels.map((each, index) => drawReference(each, index, y, across)),
    infinite > 0 &&
      svg("text", { x: width, y: height - 5, "text-anchor": "end" }, `${infinite} infinite`),
  );
  followPointer(image, series, x, y, down);
  put(area, image);
}

function directionOf(metric) {
  if (!metric.sign) return "direction unknown";
  return `${metric.sign > 0 ? "higher" : "lower"} is better${metric.inferred ? ", by its name" : ""}`;
}

/** Returns the figure, and a function that draws into it. */
function chartOf(metric) {
  const values = [
    ...metric.curves.flatMap((c) => c.values),
    ...metric.references.map((r) => r.value),
  ];
  const [least, most] = extent(values.map(number));
  const area = html("div", { class: "plot" });
  const draw = () => drawChart(area, metric, logValues.checked);
  const logValues = html("input", { type: "checkbox", onchange: draw });
  logValues.checked = least > 0 && most / least > LOG_ABOVE && metric.sign !== 1;
  const caption = html(
    "figcaption",
    {},
    html("h3", {}, metric.name),
    html("span", { class: "note" }, directionOf(metric)),
    least > 0 && html("label", { title: "Values on a log scale" }, logValues, "log"),
  );
  return {
    figure: html("figure", { class: "card", "data-metric": metric.name }, caption, area),
    draw,
  };
}
