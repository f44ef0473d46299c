// How runs are told apart: by colour, and by the part of their names that differs.

const PALETTE = [
  ...["#3b76dc", "#e8770e", "#1f9d55", "#dc3f4a", "#9160d8"],
  ...["#0ea5b7", "#d95fae", "#a8734f", "#9d9d16", "#7385a3"],
];
const GOLDEN_ANGLE = 137.5;
const LONG_NAME = 28;

/** A run's colour depends only on the names of the report's runs. First seeds get the clearest. */
function assignColours() {
  const byName = data.runs.toSorted((a, b) => collator.compare(a.name, b.name));
  const seeds = [...Map.groupBy(byName, (run) => run.setting).values()];
  const order = [...seeds.map((runs) => runs[0]), ...seeds.flatMap((runs) => runs.slice(1))];
  order.forEach((run, i) => {
    const hue = (i * GOLDEN_ANGLE) % 360;
    run.colour = PALETTE[i] ?? `oklch(${[0.56, 0.66, 0.76][i % 3]} 0.15 ${hue})`;
    run.turn = i;
  });
}
assignColours();

/** The words with which all these names start, and those with which they end. */
function commonEnds(names) {
  const words = names.map((name) => name.split(/([-_/ ]+)/));
  const shared = (lists) => {
    const differs = (word, i) => lists.some((list) => list[i] !== word || i === list.length - 1);
    return lists[0].slice(0, lists[0].findIndex(differs));
  };
  if (names.length < 2 || names.every((name) => name.length <= LONG_NAME)) return ["", ""];
  const start = shared(words);
  const end = shared(words.map((list) => list.slice(start.length).reverse())).reverse();
  return [start, end].map((some) => (some.join("").length > 4 ? some.join("") : ""));
}
const [commonStart, commonEnd] = commonEnds(data.runs.map((run) => run.name));

/** A long name without the ends that every run's name has. Nothing else is ever cut. */
function shortName(name) {
  if (commonStart && name.startsWith(commonStart)) name = `…${name.slice(commonStart.length)}`;
  if (commonEnd && name.endsWith(commonEnd)) name = `${name.slice(0, -commonEnd.length)}…`;
  return name;
}

/** The name of a run or a group of runs, after its colour. */
function nameLabel({ name, colour }, ...more) {
  const text = html("span", {}, shortName(name), more);
  return html("span", { class: "label", title: name }, swatch(colour), text);
}

/** As `nameLabel`, with the number of seeds if the group has several. */
function groupLabel(group) {
  const seeds = group.runs.length;
  return nameLabel(group, seeds > 1 && html("span", { class: "seeds soft" }, ` (${seeds} seeds)`));
}

/** A setting's runs together. It has the colour of one of them, so merging shifts no colour. */
function groupOf(runs) {
  const { colour, setting } = leastBy(runs, (run) => run.turn);
  return { name: setting, colour, runs };
}

/** What gets a line or a row: each chosen run, or each setting with its chosen seeds. */
function shownGroups() {
  const alone = (run) => ({ name: run.name, colour: run.colour, runs: [run] });
  if (!view.merge) return shownRuns().map(alone);
  const seeds = Map.groupBy(shownRuns(), (run) => run.setting).values();
  return [...seeds].map((runs) => (runs.length > 1 ? groupOf(runs) : alone(runs[0])));
}
