// The examples of a task, with what a run answered at a few of its steps.

const EXAMPLES_PER_PAGE = 10;
const ALL_STEPS = "all";
const VERDICTS = {
  r: ["right", "✓"],
  w: ["wrong", "✗"],
  p: ["partly", "◐"],
  "-": ["unjudged", "·"],
};
/** Each gets an example's verdicts, a letter for each step, and the places of the shown steps. */
const FILTERS = {
  all: () => true,
  wrong: (verdicts, { own }) => "wp".includes(verdicts[own]),
  changed: (verdicts, { places }) =>
    new Set(places.map((place) => verdicts[place]).filter((each) => each !== "-")).size > 1,
};

function examplesSection() {
  if (!excerpts.length) return [];
  return [
    heading("Examples"),
    live(controlRow(), exampleMenus),
    controlRow(
      live(html("div"), exampleFilters),
      field("findText", "Find text", {}, { page: "1" }),
    ),
    live(html("div"), exampleList),
  ];
}

/** What the view asks for, as far as the report has it. `own` and `places` index `steps`. */
function shownExcerpt() {
  const orFirst = (some, key, wanted) => some.find((each) => each[key] === wanted) ?? some[0];
  const { run } = orFirst(excerpts, "run", view.exampleRun);
  const ofRun = excerpts.filter((each) => each.run === run);
  const excerpt = orFirst(ofRun, "task", view.exampleTask || ranking?.task);
  const steps = excerpt.steps.map(String);
  const own = steps.includes(view.exampleStep) ? steps.indexOf(view.exampleStep) : excerpt.chosen;
  const others = steps.filter((_, place) => place !== own);
  const isOffered = [...others, ALL_STEPS].includes(view.against);
  const against = isOffered ? view.against : others[Math.max(0, own - 1)];
  const isCompared = (place) => place === own || [steps[place], ALL_STEPS].includes(against);
  return {
    ...excerpt,
    ofRun,
    steps,
    own,
    others,
    against,
    places: [...steps.keys()].filter(isCompared),
  };
}

function stepLabel(run, step) {
  return `Step ${step}${step === String(runsByName.get(run).best?.step) ? " (best)" : ""}`;
}

function exampleMenus() {
  const { run, task, ofRun, steps, own, others, against } = shownExcerpt();
  const choice = (name, key, options, chosen, also) =>
    labelled(
      name,
      menu(name, options, chosen, (value) => change({ [key]: value, page: "1", ...also })),
    );
  const runs = [...new Set(excerpts.map((each) => each.run))].map((name) => [
    name,
    shortName(name),
  ]);
  const stepOptions = (some) => some.map((step) => [step, stepLabel(run, step)]);
  const anyStep = { exampleStep: "", against: "" };
  return [
    choice("Run", "exampleRun", runs, run, anyStep),
    choice("Task", "exampleTask", plainOptions(ofRun.map((each) => each.task)), task, anyStep),
    choice("Checkpoint", "exampleStep", stepOptions(steps), steps[own]),
    others.length > 0 &&
      choice(
        "Compare with",
        "against",
        [...stepOptions(others), [ALL_STEPS, "All of these"]],
        against,
      ),
  ];
}

function shownFilter() {
  return Object.hasOwn(FILTERS, view.only) && hasVerdicts(shownExcerpt()) ? view.only : "all";
}

/** Scores outside 0 to 1, such as grades from 1 to 5, call no example right or wrong. */
function hasVerdicts({ verdicts }) {
  return Object.keys(verdicts).some((letters) => /[^-]/.test(letters));
}

/** How many of all the task's examples pass a filter, whether or not the report has their text. */
function passing(filter, excerpt) {
  const kinds = Object.entries(excerpt.verdicts);
  return sum(kinds.map(([verdicts, n]) => (FILTERS[filter](verdicts, excerpt) ? n : 0)));
}

function exampleFilters() {
  const excerpt = shownExcerpt();
  if (!hasVerdicts(excerpt)) return [];
  const option = (name) => [name, `${name} ${grouped(passing(name, excerpt))}`];
  const choose = (only) => change({ only, page: "1" });
  return buttons("Examples", Object.keys(FILTERS).map(option), shownFilter(), choose);
}

function textOf({ texts, answers }, { places }) {
  return [
    ...Object.values(texts),
    ...places.flatMap((place) => answers[place].outputs.map((output) => output.text)),
  ].join("\n");
}

function exampleList() {
  const [excerpt, filter] = [shownExcerpt(), shownFilter()];
  const held = excerpt.examples.filter((each) => FILTERS[filter](each.verdicts, excerpt));
  const found = view.findText
    ? held.filter((each) => matches(textOf(each, excerpt), view.findText))
    : held;
  const pages = Math.ceil(found.length / EXAMPLES_PER_PAGE);
  const page = Math.max(1, Math.min(pages, parseInt(view.page) || 1));
  const shown = found.slice((page - 1) * EXAMPLES_PER_PAGE, page * EXAMPLES_PER_PAGE);
  const total = passing(filter, excerpt);
  const where = `${excerpt.run}@${excerpt.steps[excerpt.own]}`;
  return [
    note(
      `${filter[0].toUpperCase()}${filter.slice(1)} examples of ${excerpt.task} at ${where}, scored by ${excerpt.metric}.`,
      filter === "changed" && " Their grade differs between the compared steps.",
      held.length < total && [
        ` The report has room for ${held.length} of the ${total}. All are in `,
        html("code", {}, excerpt.files[excerpt.own]),
      ],
    ),
    html(
      "div",
      { class: "card" },
      shown.length ? shown.map((each) => exampleRow(each, excerpt)) : note("There are none."),
    ),
    pages > 1 && pager(page, pages),
  ];
}

function pager(page, pages) {
  const turn = (label, to) => {
    const go = () => {
      change({ page: String(to) });
      document.getElementById("examples").scrollIntoView();
    };
    return button(label, label, go, { class: "plain", disabled: to < 1 || to > pages });
  };
  return html(
    "div",
    { class: "pager" },
    turn("Previous", page - 1),
    soft(`Page ${page} of ${pages}`),
    turn("Next", page + 1),
  );
}

function exampleRow({ index, texts, verdicts, answers }, { run, steps, places }) {
  const mark = (verdict, place) =>
    html(
      "span",
      { class: VERDICTS[verdict][0], title: `Step ${steps[place]}: ${VERDICTS[verdict][0]}` },
      VERDICTS[verdict][1],
    );
  const marks = html("span", { class: "marks" }, [...verdicts].map(mark));
  const question = html(
    "div",
    { class: "question" },
    html("h3", {}, `Example ${index}`, /[^-]/.test(verdicts) && marks),
    Object.entries(texts).map(([label, text]) => quoted(label, text)),
  );
  const replies = places.map((place) =>
    reply(answers[place], verdicts[place], stepLabel(run, steps[place])),
  );
  return html(
    "article",
    { class: "example", style: `--steps: ${places.length}` },
    question,
    replies,
  );
}

function grade(score, verdict) {
  const [name, sign] = VERDICTS[verdict];
  const other = score == null ? "not scored" : `score ${format(score, NaN, 3)}`;
  return html(
    "span",
    { class: `grade ${name}` },
    "rw".includes(verdict) ? `${sign} ${name}` : other,
  );
}

/** A task that samples several outputs for an example has a score for each, and their mean. */
function reply({ score, outputs, outputCount }, verdict, title) {
  const output = (each, index) => [
    outputCount &&
      html(
        "h4",
        {},
        `Sample ${index + 1} of ${outputCount}`,
        grade(each.score, verdict === "-" ? "-" : ({ 0: "w", 1: "r" }[each.score] ?? "p")),
      ),
    each.text !== undefined && quoted("output", each.text),
    each.cut && tag("stopped by max_new_tokens", "warning"),
    each.extracted !== undefined && quoted("extracted", each.extracted),
    each.judge !== undefined && quoted("judge", each.judge),
  ];
  const top = html("h3", {}, title, grade(score, verdict));
  return html("div", { class: `reply ${VERDICTS[verdict][0]}` }, top, outputs.map(output));
}

function quoted(label, text) {
  const shown = text.trim() ? text : html("i", { class: "soft" }, "nothing");
  return html("div", { class: "quoted", "data-label": label }, soft(label), html("pre", {}, shown));
}
