// The chosen runs and their settings, ranked by their best checkpoints.

function rankingSection() {
  if (data.runs.filter((run) => run.best).length < 2) return [];
  const tables = () => {
    const ranked = shownRuns().filter((run) => run.best);
    if (!ranked.length) return note("No run is chosen that has this metric.");
    return [runRanking(ranked), hasSeeds && settingRanking(ranked)];
  };
  return [
    heading("Ranking"),
    note(`Each run's best checkpoint by ${ranking.name}.`),
    live(html("div"), tables, { slow: true }),
  ];
}

function runRanking(ranked) {
  const tied = ({ best }) =>
    best.tiedCount ? [best.tied, soft(` (${best.tiedCount} of ${best.of})`)] : soft("not tested");
  const files = ({ best }) => [
    best.path && best.weights !== "gone" && copyButton(best.path, "Copy path"),
    !best.path && best.save && copyButton(best.save, "Copy command"),
    best.weights in WEIGHTS && tag(WEIGHTS[best.weights][0], "warning"),
  ];
  const columns = [
    nameColumn("Run"),
    estimateColumn(ranking.name, ranking, (run) => run.best, { style: "number strong" }),
    ranked.some((run) => formatInterval(run.best)) && {
      title: "95% interval",
      show: (run) => formatInterval(run.best),
    },
    rangeColumn(ranked, (run) => run.best),
    numberColumn("Rank", (run) => run.best.rank),
    { title: "Best step", value: (run) => run.best.step, style: "number" },
    ranked.some((run) => run.best.tiedCount) && {
      title: "Steps not measurably worse",
      value: (run) => run.best.tiedCount,
      show: tied,
      style: "wrap",
    },
    (!view.printing || ranked.some((run) => run.best.weights in WEIGHTS)) && {
      title: "Weights",
      show: files,
    },
  ];
  return table("best", columns, ranked, 10);
}

function settingRanking(ranked) {
  const rowOf = (runs) => {
    const scored = runs.filter((run) => run.best);
    const [value, std] = [number(scored[0]?.best.mean), number(scored[0]?.best.std)];
    return {
      ...groupOf(runs),
      scored: scored.length,
      value,
      std,
      low: value - std,
      high: value + std,
    };
  };
  const names = new Set(ranked.map((run) => run.setting));
  const scored = [...names].map((name) => rowOf(settings.get(name)));
  const mean = estimateColumn("Mean", ranking, (row) => row, { style: "number strong" });
  const rows = sorted(scored, mean, -ranking.sign);
  const seeds = ({ scored, runs }) =>
    scored < runs.length ? `${scored} of ${runs.length}` : `${scored}`;
  const columns = [
    nameColumn("Setting"),
    numberColumn("Seeds", (row) => row.scored, { show: seeds }),
    mean,
    numberColumn("Standard deviation", (row) => row.std, { show: ({ std }) => format(std, std) }),
    rangeColumn(rows, (row) => row),
  ];
  return [
    note(
      `A setting is the runs that differ only in their seed. This is the mean of all its seeds' best values.`,
    ),
    table("settings", columns, rows, 10),
  ];
}
