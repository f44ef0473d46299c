// The answer: which checkpoint is the best, where it is, and what ties with it.

const WEIGHTS = {
  held: ["in the hold", "The trainer has deleted it. This is the copy in the hold."],
  gone: ["weights gone", "Its weights are gone: they were deleted from this path."],
  unlisted: ["not in the config", "The config no longer finds it. This is where it last was."],
};
const OF_AN_AVERAGE = {
  gone: "Some of those weights are gone.",
  unlisted: "The config no longer makes this average.",
};
const MOST_TIES_NAMED = 8;

function bestSection() {
  const ranked = data.runs.filter((run) => run.best);
  const whyNone = data.runs.length
    ? "No metric's direction is known. Set higher_is_better on a task to rank by it."
    : "There are no results yet.";
  const title = html("h2", { class: "unseen" }, "Best checkpoint");
  return [title, ranked.length ? answerCard(ranked) : note(whyNone), missingNotice()];
}

function answerCard(ranked) {
  const [{ name, best }] = ranked;
  const interval = formatInterval(best);
  const level = (each) => `${each.name} has ${formatEstimate(estimateAt(each, 0))}`;
  const instead = data.primary
    ? `The primary metric, ${data.primary}, has no values or no known direction, so this one ranks the runs.`
    : "The config names no primary metric, so the first with a known direction ranks the runs.";
  return html(
    "div",
    { class: "card answer" },
    html(
      "div",
      { class: "score" },
      html("span", {}, ranking.name),
      html("b", {}, formatEstimate(best)),
      interval && soft(`95% interval ${interval}`),
      soft(directionOf(ranking)),
    ),
    html(
      "div",
      {},
      html(
        "p",
        { class: "lead" },
        html("b", {}, `${name}@${best.step}`),
        ` has the best ${ranking.name}.`,
      ),
      whereabouts(best),
      best.left && [
        html(
          "p",
          {},
          `The run's best that is left is step ${best.left.step}, with ${formatEstimate(best.left)}:`,
        ),
        whereabouts(best.left),
      ],
      note(tiesOf(ranked).join(" ")),
      ranking.references.length > 0 &&
        note(`For reference, ${ranking.references.map(level).join(", ")}.`),
      data.counts.pending > 0 &&
        note(`This may change, with ${count(data.counts.pending, "result")} pending.`),
      data.primary !== ranking.name && note(instead),
    ),
  );
}

function whereabouts({ path, average, weights, save }) {
  const warning = (average && OF_AN_AVERAGE[weights]) || WEIGHTS[weights]?.[1];
  const kind = average ? `It is ${average}.` : save && "It is an adapter.";
  return [
    path && copyable(path),
    kind && note(kind, save && " To save it as a whole model:"),
    save && copyable(save),
    warning && html("p", { class: "warning" }, warning),
  ];
}

function tiesOf([{ best }, ...others]) {
  const level = others.filter((run) => run.best.rank === best.rank);
  const names = level.map((run) => `${run.name}@${run.best.step}`);
  return [
    level.length && `It ties with ${someOf(names, MOST_TIES_NAMED)}.`,
    best.equal && `Steps of this run with the same value: ${best.equal}.`,
    best.tiedCount > 1 &&
      `Steps of this run that are not measurably worse: ${best.tied} (${best.tiedCount} of ${best.of}).`,
    best.tiedCount === 1 && best.of > 1 && "Every other step of this run is measurably worse.",
  ].filter(Boolean);
}
