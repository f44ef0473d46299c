// Reading a chart's values with the mouse, a finger or the arrow keys, and zooming by a drag.

const MOST_IN_TOOLTIP = 10;
const SHORTEST_DRAG = 8;
const tooltip = document.getElementById("tooltip");
/** Takes the cursor off the chart that has it. */
let stopReading = () => {};

/** Fades all lines under `root` but those with these names, or none if there are no names. */
function highlight(root, names) {
  root.classList.toggle("focused", names.length > 0);
  for (const each of root.querySelectorAll(".series")) {
    each.classList.toggle("focus", names.includes(each.dataset.name));
  }
}

/** The listeners of an element that highlights a run's lines while the mouse is on it. */
function highlighting(run) {
  const show = (names) => highlight(document.getElementById("charts"), names);
  const onpointerenter = ({ pointerType }) =>
    pointerType === "mouse" && isShown(run) && show([run.name, run.setting]);
  return { onpointerenter, onpointerleave: () => show([]), onchange: () => show([]) };
}

/** A stop is a point or a gap that the cursor can rest on, with its series and its height. */
function stopsOf(series, { x, y }) {
  const points = series.points.filter((point) => !Number.isNaN(point.value));
  return [...points, ...series.gaps]
    .filter((point) => x.has(point.x))
    .map((point) => ({ series, point, height: point.height ?? y.at(point.value) }))
    .sort((a, b) => a.point.x - b.point.x);
}

function tooltipRow({ series, point }, isChosen) {
  const steps =
    point.last > point.first ? `steps ${point.first}–${point.last}` : `step ${point.step}`;
  const details = point.state
    ? [series.runs.length > 1 && shortName(point.run), steps]
    : [uncertaintyOf(point), seedsOf(point, series), shownAxis() !== "step" && steps];
  return html(
    "tr",
    { class: isChosen && "nearest" },
    html("td", {}, nameLabel(series)),
    html(
      "td",
      { class: "number" },
      point.state ? tag(point.state, point.state) : formatEstimate(point),
    ),
    html("td", { class: "soft" }, details.filter(Boolean).join(" · ")),
  );
}

/** Lists the chosen stop and those of the nearest other lines at the same place. */
function showTooltip(chosen, stops, axis, { x: across, y: down }) {
  const { x, step, runs } = chosen.point;
  const distance = (stop) => (stop === chosen ? -1 : Math.abs(stop.height - chosen.height));
  const level = stops
    .filter((stop) => stop.point.x === x)
    .sort((a, b) => distance(a) - distance(b));
  const rows = level.slice(0, MOST_IN_TOOLTIP).sort((a, b) => a.height - b.height);
  const place = axis === "step" ? `step ${step}` : `${axis} ${compact(x, 4)}`;
  const start = step === 0 && runs?.[0].start;
  put(
    tooltip,
    html("b", {}, place, start && soft(` · the start, ${start}`)),
    html(
      "table",
      {},
      rows.map((stop) => tooltipRow(stop, stop === chosen)),
    ),
    level.length > rows.length && soft(`and ${level.length - rows.length} more`),
  );
  tooltip.hidden = false;
  const { offsetWidth: width, offsetHeight: height } = tooltip;
  const fitsRight = across + width + 30 < innerWidth;
  const fitsBeside = fitsRight || across > width + 20;
  // In a narrow window it goes above the point, where no finger covers it.
  const top = fitsBeside || down < height + 20 ? down + 14 : down - height - 16;
  tooltip.style.left = `${Math.max(4, fitsRight ? across + 16 : across - 16 - width)}px`;
  tooltip.style.top = `${Math.min(top, innerHeight - height - 8)}px`;
}

/** The stop to which a key moves the cursor. Left and right stay on a line; up and down change it. */
function stopAfterKey(key, chosen, stops) {
  const own = stops.filter((stop) => stop.series === (chosen ?? stops[0]).series);
  const turn = { ArrowUp: -1, ArrowDown: 1 }[key];
  if (turn && chosen) {
    const lines = [...new Set(stops.map((stop) => stop.series))];
    const next = lines.at((lines.indexOf(chosen.series) + turn) % lines.length);
    const others = stops.filter((stop) => stop.series === next);
    return leastBy(others, (stop) => Math.abs(stop.point.x - chosen.point.x));
  }
  const [index, last] = [own.indexOf(chosen), own.length - 1];
  const to = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: last }[key];
  return own[turn ? 0 : Math.max(0, Math.min(last, to))];
}

/** The pointer's place in the chart's own units. A neighbour's caption can stretch a chart. */
function placeIn(image, { clientX, clientY }) {
  return new DOMPoint(clientX, clientY).matrixTransform(image.getScreenCTM().inverse());
}

function makeReadable(image, series, frame, axis) {
  const overlay = image.appendChild(svg("g", { class: "overlay" }));
  let [stops, chosen] = [null, null];
  const everyStop = () => (stops ??= series.flatMap((each) => stopsOf(each, frame)));
  const choose = (stop) => {
    if (!stop) return;
    if (!chosen) stopReading();
    chosen = stop;
    const across = frame.x.at(stop.point.x);
    const bands = series.length > MOST_BANDS && drawBands(stop.series, frame);
    put(
      overlay,
      svg("path", { class: "cursor", d: `M${across},${frame.top}V${frame.bottom}` }),
      svg(
        "g",
        { color: stop.series.colour },
        clipped(frame, bands, svg("circle", { class: "dot", cx: across, cy: stop.height, r: 4.5 })),
      ),
    );
    highlight(image, [stop.series.name]);
    const down = Math.max(frame.top, Math.min(frame.bottom, stop.height));
    showTooltip(
      stop,
      stops,
      axis,
      new DOMPoint(across, down).matrixTransform(image.getScreenCTM()),
    );
    stopReading = () => {
      chosen = null;
      put(overlay);
      highlight(image, []);
      tooltip.hidden = true;
    };
  };
  const onpointermove = (event) => {
    const { x, y } = placeIn(image, event);
    const distance = ({ point, height }) => Math.hypot(3 * (frame.x.at(point.x) - x), height - y);
    choose(leastBy(everyStop(), distance));
  };
  const onkeydown = (event) => {
    const isPlain = !event.altKey && !event.ctrlKey && !event.metaKey;
    const next = isPlain && everyStop().length && stopAfterKey(event.key, chosen, stops);
    if (next) event.preventDefault();
    if (event.key === "Escape") stopReading();
    choose(next);
  };
  // A finger leaves when it is lifted, which is when its owner wants to read.
  const onpointerleave = (event) => event.pointerType === "mouse" && stopReading();
  const listeners = { onpointermove, onpointerdown: onpointermove, onpointerleave, onkeydown };
  fill(image, { tabindex: 0, onblur: () => stopReading(), ...listeners }, []);
}

function makeZoomable(image, { x, left, right, top, bottom }, axis) {
  const box = image.appendChild(svg("rect", { class: "zoom", y: top, height: bottom - top }));
  const across = (event) => Math.max(left, Math.min(right, placeIn(image, event).x));
  let start = null;
  const onpointerdown = (event) => {
    if (event.pointerType !== "mouse" || event.button !== 0 || !x.placeAt) return;
    start = across(event);
    image.setPointerCapture(event.pointerId);
  };
  const onpointermove = (event) => {
    if (start === null) return;
    const [from, to] = extent([start, across(event)]);
    fill(box, { x: from, width: to - from }, []);
  };
  const onpointerup = (event) => {
    const ends = extent([start ?? NaN, across(event)]);
    start = null;
    box.removeAttribute("width");
    if (ends[1] - ends[0] < SHORTEST_DRAG) return;
    const round = (place) => (axis === "epoch" ? place : Math.round(place));
    const [from, to] = ends.map((end) => compact(round(x.placeAt(end)), 6));
    change({ from, to });
  };
  const ondblclick = () => change({ from: "", to: "" });
  fill(image, { onpointerdown, onpointermove, onpointerup, ondblclick }, []);
}

addEventListener("scroll", () => stopReading());
addEventListener("viewchange", () => stopReading());
addEventListener("pointerdown", ({ target }) => target.closest(".plot") || stopReading());
