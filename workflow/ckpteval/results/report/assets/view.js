// The view: all that the reader has chosen. It is kept here and in the URL, and nowhere else.

const MANY_RUNS = 10;

/** Each key's default. A key is a text, a list of texts, or true or false. */
const DEFAULTS = {
  section: "",
  runs: [], // only these, if any
  hidden: [], // all runs but these
  metrics: [], // only these, if any; otherwise one chart for each task
  tabs: [], // the metrics that tasks' charts show in place of their first
  merge: hasSeeds && data.runs.length > MANY_RUNS,
  findRuns: "",
  findMetrics: "",
  x: axes.includes(data.xAxis) ? data.xAxis : "step",
  logX: false,
  flipY: [], // the metrics whose scale, linear or log, is not the one that suits their values
  from: "",
  to: "",
  at: ranking ? "best" : "latest",
  sort: [], // table:+column or table:-column
  expanded: [], // the lists that are shown whole
  category: "",
  exampleRun: "",
  exampleTask: "",
  exampleStep: "",
  against: "",
  only: "all",
  findText: "",
  page: "1",
};
/** These describe the window, so they stay out of the URL. */
const surroundings = { width: innerWidth, printing: false };

const state = { ...stateIn(location.hash), ...surroundings };
/** The keys that the part that is being built has read. See parts.js. */
let keysRead = null;
const view = new Proxy(state, { get: (_, key) => (keysRead?.add(key), state[key]) });

function stateIn(hash) {
  const given = new URLSearchParams(hash.slice(1));
  const read = ([key, usual]) => {
    if (!given.has(key)) return [key, usual];
    if (Array.isArray(usual)) return [key, given.getAll(key)];
    return [key, typeof usual === "boolean" ? given.get(key) === "true" : given.get(key)];
  };
  return Object.fromEntries(Object.entries(DEFAULTS).map(read));
}

function isSame(a, b) {
  return JSON.stringify(a) === JSON.stringify(b);
}

function writeUrl() {
  const chosen = Object.keys(DEFAULTS).filter((key) => !isSame(state[key], DEFAULTS[key]));
  const pairs = chosen.flatMap((key) => [state[key]].flat().map((value) => [key, value]));
  const hash = String(new URLSearchParams(pairs)).replaceAll("%2F", "/");
  try {
    history.replaceState(null, "", `${location.href.split("#")[0]}${hash && "#"}${hash}`);
  } catch {
    // A page inside `snakemake --report` has no URL that it may change. It works without.
  }
}

/** The only way to change the view. */
function change(values) {
  const keys = Object.keys(values).filter((key) => !isSame(state[key], values[key]));
  if (!keys.length) return;
  Object.assign(state, values);
  if (keys.some((key) => key in DEFAULTS)) writeUrl();
  dispatchEvent(new CustomEvent("viewchange", { detail: keys }));
}

/** The list with these items added, or taken out. */
function toggled(list, items, present) {
  const given = new Set(items);
  return [...list.filter((item) => !given.has(item)), ...(present ? items : [])];
}

/** The view's lists as sets, since there can be thousands of runs. */
const sets = new WeakMap();

function isAmong(list, item) {
  if (!sets.has(list)) sets.set(list, new Set(list));
  return sets.get(list).has(item);
}

function isShown({ name }) {
  return (!view.runs.length || isAmong(view.runs, name)) && !isAmong(view.hidden, name);
}

/** The chosen runs, the best first. */
function shownRuns() {
  return data.runs.filter(isShown);
}

/** The URL names the shown runs or the hidden ones, whichever are fewer. */
function chooseRuns(runs) {
  const names = (some) => some.map((run) => run.name);
  if (!runs.length) change({ runs: [""], hidden: [] });
  else if (2 * runs.length <= data.runs.length) change({ runs: names(runs), hidden: [] });
  else change({ runs: [], hidden: names(toggled(data.runs, runs, false)) });
}

function showRuns(runs, shown) {
  chooseRuns(toggled(shownRuns(), runs, shown));
}

/** The metrics that the reader has ticked. There may be none. */
function chosenMetrics() {
  return data.metrics.filter((metric) => isAmong(view.metrics, metric.name));
}

/** The ticked metrics, or else all but those of single categories. */
function shownMetrics() {
  const chosen = chosenMetrics();
  return chosen.length
    ? chosen
    : data.metrics.filter((metric) => !metric.whole || metric === ranking);
}

function shownAxis() {
  return axes.includes(view.x) ? view.x : DEFAULTS.x;
}

/** Whether the sidebar lies above the charts. page.css has the same width. */
function isNarrow() {
  return view.width <= 860;
}

/** Whether a text has each of the words that the reader has typed. */
function matches(text, typed) {
  const words = typed.toLowerCase().split(/\s+/);
  return words.every((word) => text.toLowerCase().includes(word));
}

addEventListener("hashchange", () => change(stateIn(location.hash)));
addEventListener("resize", () => state.printing || change({ width: innerWidth }));
addEventListener("beforeprint", () => change({ printing: true }));
addEventListener("afterprint", () => change({ printing: false, width: innerWidth }));
