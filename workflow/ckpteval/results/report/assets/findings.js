// What the statistics say about the chosen runs: which metrics are clear, and where they drop.

/** A metric's figures from signal.csv. Each is the median over the chosen runs that have it. */
function signalOf(metric, runs) {
  const found = runs.map((run) => metric.byRun.get(run)?.signal).filter(Boolean);
  const [noise, signal, snr, trend] = [0, 1, 2, 3].map((i) =>
    median(found.map((each) => number(each[i]))),
  );
  return { name: metric.name, runs: found.length, noise, signal, snr, trend };
}

function signalSection() {
  if (!data.metrics.some((metric) => metric.curves.some((curve) => curve.signal))) return [];
  const figure = (title, key, more) =>
    numberColumn(title, (row) => row[key], { show: (row) => format(row[key], NaN, 2), ...more });
  const ratio = figure("Signal / noise", "snr", { style: "number strong", highFirst: true });
  const columns = [
    textColumn("Metric", (row) => row.name),
    ratio,
    figure("Signal", "signal"),
    figure("Noise", "noise"),
    figure("Trend", "trend", { show: (row) => row.trend.toFixed(2), highFirst: true }),
    data.runs.length > 1 && numberColumn("Runs", (row) => row.runs),
  ];
  const build = () => {
    const runs = shownRuns();
    const rows = shownMetrics()
      .map((metric) => signalOf(metric, runs))
      .filter((row) => row.runs);
    if (!rows.length) return note("The chosen runs and metrics have too few checkpoints.");
    return table("signal", columns, sorted(rows, ratio, -1), 8);
  };
  return [
    heading("Signal"),
    note(
      "Which metrics can tell checkpoints apart. The signal is how far a metric moves over a run, ",
      "and the noise is how much it jitters between late checkpoints. ",
      "A trend of 1 means that every checkpoint is better than the one before.",
      data.runs.length > 1 && " Each figure is the median over the chosen runs.",
    ),
    live(html("div"), build, { slow: true }),
  ];
}

/** One fall often shows in many metrics. It gets one row, which has the primary metric if it can. */
function chosenDrops() {
  const metrics = new Set(chosenMetrics().map((metric) => metric.name));
  const isChosen = ({ run, metric }) =>
    isShown({ name: run }) && (!metrics.size || metrics.has(metric));
  const falls = Map.groupBy(data.drops.filter(isChosen), ({ run, steps }) => `${run}@${steps}`);
  return [...falls.values()].map((drops) => {
    const shown = drops.find((drop) => drop.metric === data.rankedBy) ?? drops[0];
    return { ...shown, others: drops.filter((drop) => drop !== shown).map((drop) => drop.metric) };
  });
}

function dropsSection() {
  if (!data.runs.length) return [];
  if (!data.drops.length) {
    const text =
      "No checkpoint is measurably worse than the one before it, " +
      "in any metric that has per-example scores and a known direction.";
    return [heading("Drops"), note(text)];
  }
  const columns = [
    nameColumn("Run", (drop) => runsByName.get(drop.run)),
    numberColumn("Steps", (drop) => drop.steps[1], { show: (drop) => drop.steps.join(" → ") }),
    { title: "Metric", value: (drop) => drop.metric },
    estimateColumn("Before", null, (drop) => estimateAt(drop, 0)),
    estimateColumn("After", null, (drop) => estimateAt(drop, 1), { style: "number strong" }),
    numberColumn("p", (drop) => drop.p, {
      show: ({ p }) => (p < 1e-12 ? "< 1e-12" : format(p, NaN, 2)),
    }),
    { title: "Also in", show: ({ others }) => someOf(others, 4), style: "wrap" },
  ];
  const build = () => {
    const rows = chosenDrops();
    return rows.length
      ? table("drops", columns, rows, 8)
      : note("The chosen runs and metrics have none.");
  };
  return [
    heading("Drops"),
    note(
      "Where a checkpoint is measurably worse than the one before it, ",
      "by a paired test that is corrected for all the run's comparisons.",
      data.dropCount > data.drops.length &&
        ` The report has the clearest ${data.drops.length} of ${data.dropCount}.`,
    ),
    live(html("div"), build, { slow: true }),
  ];
}
