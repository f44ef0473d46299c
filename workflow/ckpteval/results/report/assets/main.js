// The curves' controls, and putting the page together.

const DRAWN_AT_ONCE = 24; // further charts are drawn as they come into view
const MOST_TOGGLES = 500;

function legendOf(grid, redraw) {
  const toggles = html("div", { id: "toggles" });
  const filter = html("input", { type: "search", placeholder: "Find runs", oninput: () => list() });
  const matching = () =>
    view.names().filter((name) => name.toLowerCase().includes(filter.value.toLowerCase()));
  const paint = () => {
    const colourOf = colours();
    for (const label of toggles.querySelectorAll("label")) {
      label.querySelector("input").checked = !view.hidden().has(label.dataset.name);
      label.querySelector(".swatch").style.background = colourOf.get(label.dataset.name) ?? MUTED;
    }
  };
  const show = (names, shown) => {
    names.forEach((name) => view.hidden()[shown ? "delete" : "add"](name));
    paint();
    redraw();
  };
  const toggle = (name) =>
    html(
      "label",
      {
        "data-name": name,
        onpointerenter: () => highlight(grid, name),
        onpointerleave: () => highlight(grid, null),
      },
      html("input", { type: "checkbox", onchange: (event) => show([name], event.target.checked) }),
      swatch(MUTED),
      name,
    );
  const list = () => {
    const names = matching();
    put(
      toggles,
      names.slice(0, MOST_TOGGLES).map(toggle),
      names.length > MOST_TOGGLES && note("Search for others."),
    );
    paint();
  };
  const button = (label, shown) =>
    html("button", { class: "link", onclick: () => show(matching(), shown) }, label);
  filter.hidden = data.runs.length <= PALETTE.length;
  list();
  const buttons = html("div", { class: "controls" }, button("All", true), button("None", false));
  return { legend: html("aside", { id: "legend", class: "card" }, filter, buttons, toggles), list };
}

function curvesSection() {
  if (!data.metrics.length) return [];
  const charts = new Map(data.metrics.map(chartOf).map(({ figure, draw }) => [figure, draw]));
  const grid = html("div", { id: "charts", class: charts.size < 3 && "few" }, [...charts.keys()]);
  const explanation = note();
  const watcher = new IntersectionObserver(
    (entries) =>
      entries.filter((entry) => entry.isIntersecting).forEach((entry) => draw(entry.target)),
    { rootMargin: "600px" },
  );
  const draw = (figure) => {
    watcher.unobserve(figure);
    charts.get(figure)();
  };
  const redraw = () => {
    const shown = [...charts.keys()].filter((figure) => !figure.hidden);
    shown.forEach((figure, i) => (i < DRAWN_AT_ONCE ? draw(figure) : watcher.observe(figure)));
    put(explanation, explainCurves());
  };
  const { legend, list } = legendOf(grid, redraw);
  const setSteps = (option) => {
    view.logSteps = option === "log";
    redraw();
  };
  const setLines = (option) => {
    view.bySetting = option === "settings";
    list();
    redraw();
  };
  const findMetrics = ({ target }) => {
    const wanted = target.value.toLowerCase();
    charts.forEach(
      (_, figure) => (figure.hidden = !figure.dataset.metric.toLowerCase().includes(wanted)),
    );
    redraw();
  };
  const alone = data.runs.length === 1;
  redrawOnResize(grid, redraw);
  return [
    html("h2", {}, "Curves"),
    explanation,
    html(
      "div",
      { class: "controls" },
      choice("Steps", ["linear", "log"], "linear", setSteps),
      hasSeeds &&
        choice("Lines", ["runs", "settings"], view.bySetting ? "settings" : "runs", setLines),
      charts.size > 6 &&
        html("input", { type: "search", placeholder: "Find metrics", oninput: findMetrics }),
    ),
    html("div", { class: alone ? "explorer alone" : "explorer" }, !alone && legend, grid),
  ];
}

/** The first drawing too, since only then is the size known. */
function redrawOnResize(grid, redraw) {
  let width = null;
  const check = () => {
    if (grid.clientWidth === width) return;
    width = grid.clientWidth;
    redraw();
  };
  queueMicrotask(check);
  addEventListener("resize", check);
}

function explainCurves() {
  const shown = view.shown().length;
  return [
    view.bySetting
      ? "Lines are means over the seeds at the steps that all of them have, and bands one standard deviation. Seeds that share under half of their steps are drawn singly, with their 95% intervals."
      : "Bands are 95% intervals over the examples, and a ring marks a run's best step.",
    shown > PALETTE.length && ` The best ${PALETTE.length} are in colour.`,
    shown > MOST_BANDS && " Point at a line to see its band.",
    data.thinnedTo && ` Long curves are thinned to ${data.thinnedTo} points; metrics.csv has all.`,
    data.metricsLeftOut > 0 &&
      ` ${count(data.metricsLeftOut, "more metric")} can be found in metrics.csv.`,
  ];
}

function buildPage() {
  const sections = {
    best: bestSection,
    problems: problemsSection,
    curves: curvesSection,
    runs: runsSection,
    drops: dropsSection,
    samples: samplesSection,
  };
  for (const [id, build] of Object.entries(sections)) {
    const heading = put(document.getElementById(id), build()).querySelector("h2");
    if (heading)
      document.querySelector("nav").append(html("a", { href: `#${id}` }, heading.textContent));
  }
  const states = Object.entries(data.counts).map(
    ([state, n]) => `${n.toLocaleString("en-US")} ${state}`,
  );
  const totals = [
    count(data.runs.length, "run"),
    count(data.checkpoints, "checkpoint"),
    states.length && `results: ${states.join(", ")}`,
    data.newest && `newest from ${data.newest.slice(0, 16).replace("T", " ")} UTC`,
  ];
  document.title = `${data.title}: checkpoint evaluation`;
  put(
    document.querySelector("h1"),
    "Checkpoint evaluation",
    html("span", { class: "soft" }, ` · ${data.title}`),
  );
  put(document.getElementById("totals"), totals.filter(Boolean).join(" · "));
  put(
    document.querySelector("footer"),
    `Made by ckpteval ${data.version}, with the CSV tables beside this file.`,
  );
}

buildPage();
