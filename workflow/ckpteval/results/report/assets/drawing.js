// Drawing a chart as SVG. A `frame` has the scales `x` and `y` and the edges of the plotted area.

const MOST_BANDS = 8;
const PIXELS_PER_DOT = 9;
const COLUMN = 2; // in pixels, about as wide as a line

/** Of the points in a narrow column, only the lowest and the highest can be seen. */
function visible(points, x, low = "value", high = "value") {
  const kept = [];
  for (let start = 0, end = 0; start < points.length; start = end) {
    const across = x.at(points[start].x);
    let [lowest, highest] = [start, start];
    for (end++; end < points.length && Math.abs(x.at(points[end].x) - across) < COLUMN; end++) {
      if (points[end][low] < points[lowest][low]) lowest = end;
      if (points[end][high] > points[highest][high]) highest = end;
    }
    kept.push(points[Math.min(lowest, highest)]);
    if (lowest !== highest) kept.push(points[Math.max(lowest, highest)]);
  }
  return kept;
}

function pathThrough(points, key, { x, y }) {
  const short = (pixels) => Math.round(10 * pixels) / 10;
  return points.map((point) => `${short(x.at(point.x))},${short(y.at(point[key]))}`).join("L");
}

/** The band of a single point is a bar. */
function drawBands({ lines }, frame) {
  const draw = ({ points }) => {
    const known = points.filter((point) => !Number.isNaN(point.low + point.high));
    const shown = visible(known, frame.x, "low", "high");
    const edges = [pathThrough(shown, "low", frame), pathThrough(shown.reverse(), "high", frame)];
    const kind = shown.length > 1 ? "band" : "band bar";
    return shown.length > 0 && svg("path", { class: kind, d: `M${edges.join("L")}Z` });
  };
  return lines.map(draw);
}

function drawDot(point, { x, y }, kind, r) {
  return svg("circle", { class: kind, cx: x.at(point.x), cy: y.at(point.value), r });
}

function drawLine({ points, isWhole, follows }, frame, hasDots) {
  const kind = isWhole ? "" : " fewer";
  const d = `M${pathThrough(visible(points, frame.x), "value", frame)}`;
  const dots = points.length === 1 || hasDots ? points : [];
  return [
    follows &&
      svg("path", {
        class: "line fewer",
        d: `M${pathThrough([follows, points[0]], "value", frame)}`,
      }),
    points.length > 1 && svg("path", { class: `line${kind}`, d }),
    dots.map((point) => drawDot(point, frame, `dot${kind}`, isWhole ? 2.3 : 2.6)),
  ];
}

/** A gap has no value, so its cross lies between the points on either side of it. */
function heightOfGap(gap, series, { x, y, bottom }) {
  const finite = series.points.filter((point) => Number.isFinite(point.value));
  const before = finite.findLast((point) => point.x <= gap.x);
  const after = finite.find((point) => point.x > gap.x);
  if (!before || !after) return (before ?? after) ? y.at((before ?? after).value) : bottom - 8;
  const share = (x.at(gap.x) - x.at(before.x)) / (x.at(after.x) - x.at(before.x)) || 0;
  return y.at(before.value) * (1 - share) + y.at(after.value) * share;
}

function drawGap(gap, frame) {
  const [start, end] = [frame.x.at(gap.x), frame.x.at(gap.end)];
  const cross = (across) => `M${across - 4},${gap.height - 4}l8,8m0,-8l-8,8`;
  const stretch = end > start ? `M${start},${gap.height}H${end}${cross(end)}` : "";
  return svg("path", { class: "gap", "data-state": gap.state, d: cross(start) + stretch });
}

function drawSeries(series, frame, isCrowded) {
  const shown = series.points.filter((point) => frame.x.has(point.x)).length;
  const hasDots = !isCrowded && shown * PIXELS_PER_DOT < frame.right - frame.left;
  const best = series.points.find(({ step, value }) => step === series.best && isFinite(value));
  return svg(
    "g",
    { class: "series", "data-name": series.name, color: series.colour },
    !isCrowded && drawBands(series, frame),
    series.lines.map((line) => drawLine(line, frame, hasDots)),
    best && drawDot(best, frame, "best", isCrowded ? 2.6 : 4),
    series.gaps.map((gap) => drawGap(gap, frame)),
  );
}

function drawText(text, x, y, anchor) {
  return svg("text", { x, y, "text-anchor": anchor }, text);
}

function drawAxes({ x, y, left, right, bottom }, axis) {
  const rules = y.ticks.map((tick) => `M${left},${Math.round(y.at(tick)) + 0.5}H${right}`);
  const marks = x.ticks.map((tick) => `M${Math.round(x.at(tick)) + 0.5},${bottom}v4`);
  return svg(
    "g",
    {},
    svg("path", { class: "grid", d: rules.join("") }),
    svg("path", { class: "axis", d: `M${left},${bottom + 0.5}H${right}${marks.join("")}` }),
    y.ticks.map((tick) => drawText(compact(tick), left - 8, y.at(tick) + 4, "end")),
    x.ticks.map((tick) => drawText(compact(tick), x.at(tick), bottom + 17, "middle")),
    drawText(axis, (left + right) / 2, bottom + 32, "middle"),
  );
}

/** Every other name stands on the left, so that close levels can both be read. */
function drawReference({ name, value }, index, { y, left, right }) {
  const [across, anchor] = index % 2 ? [left + 4, "start"] : [right, "end"];
  return svg(
    "g",
    { class: "reference" },
    svg("path", { d: `M${left},${y.at(value)}H${right}` }),
    drawText(name, across, y.at(value) - 5, anchor),
  );
}

/** An inner SVG element cuts off whatever a zoom leaves outside. */
function clipped({ left, right, top, bottom }, ...children) {
  const box = { x: left - 6, y: top - 6, width: right - left + 12, height: bottom - top + 6 };
  return svg("svg", { ...box, viewBox: Object.values(box).join(" ") }, children);
}
