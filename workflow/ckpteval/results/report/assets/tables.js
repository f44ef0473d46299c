// The sections that are tables.

const collator = new Intl.Collator("en", { numeric: true });

function isBlank(value) {
  return value == null || value === "" || Number.isNaN(value);
}

/**
 * A table that sorts by a click on a header, and at first shows only `most` rows.
 * A column has a `title`, the `value` of a row to sort by, and perhaps how to `show` it.
 */
function table(columns, rows, most) {
  const body = html("tbody");
  const more = html("button", { class: "link more", onclick: () => draw((most *= 50)) });
  const cell = (column, row) => (column.show ? column.show(row) : String(column.value(row) ?? ""));
  const draw = () => {
    const cells = (row) =>
      columns.map((each) => html("td", { class: each.style }, cell(each, row)));
    put(
      body,
      rows.slice(0, most).map((row) => html("tr", {}, cells(row))),
    );
    put(more, rows.length > 50 * most ? "Show more" : `Show all ${rows.length}`);
    more.hidden = rows.length <= most;
  };
  const sort = (column, header) => {
    const before = header.getAttribute("aria-sort");
    const sign = before ? (before === "ascending" ? -1 : 1) : column.highFirst ? -1 : 1;
    headers.forEach((each) => each.removeAttribute("aria-sort"));
    header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    rows = [...rows].sort((first, second) => {
      const [a, b] = [column.value(first), column.value(second)];
      if (isBlank(a) || isBlank(b)) return isBlank(a) - isBlank(b);
      const numeric = typeof a === "number" && typeof b === "number";
      return sign * (numeric ? (a > b) - (a < b) : collator.compare(a, b));
    });
    draw();
  };
  const headers = columns.map((column) => {
    const button = html("button", { onclick: () => sort(column, button.parentNode) }, column.title);
    return html("th", { class: column.style }, column.value ? button : column.title);
  });
  draw();
  const whole = html("table", {}, html("thead", {}, html("tr", {}, headers)), body);
  return html("div", { class: "card" }, html("div", { class: "scroll" }, whole), more);
}

function numberColumn(title, value, more = {}) {
  const read = (row) => number(value(row));
  return { title, value: read, show: (row) => format(read(row)), style: "number", ...more };
}

function nameColumn(title, value) {
  return {
    title,
    value,
    style: "name",
    show: (row) => html("span", { title: value(row) }, value(row)),
  };
}

/** Each row's value and range on one scale, so that overlaps can be seen. */
function rangeColumn(rows, range) {
  const [least, most] = extent(rows.flatMap((row) => range(row).map(number)));
  const at = (value) => 5 + (230 * (Math.min(number(value), most) - least)) / (most - least || 1);
  const show = (row) => {
    const [low, value, high] = range(row).map(at);
    return svg(
      "svg",
      { class: "range", width: 240, height: 14, "aria-hidden": true },
      Number.isFinite(low + high) &&
        svg("path", { d: `M${low},7H${high}`, stroke: "#a9c2ec", "stroke-width": 4 }),
      Number.isFinite(value) && svg("circle", { cx: value, cy: 7, r: 3.5, fill: PALETTE[0] }),
    );
  };
  return rows.length > 1 ? [{ title: "", show }] : [];
}

function bestSection() {
  const ranked = data.runs.filter((run) => run.best);
  const heading = html("h2", {}, "Best checkpoints");
  if (!data.runs.length) return [heading, note("There are no results yet.")];
  if (!ranked.length) {
    return [
      heading,
      note("No metric's direction is known. Set higher_is_better on a task to rank by it."),
    ];
  }
  const { name, best } = ranked[0];
  const range = interval(best.low, best.high);
  const tied = ({ best }) => {
    if (!best.tiedCount) return html("span", { class: "soft" }, "no per-example scores to test");
    return [best.tied, html("span", { class: "soft" }, ` (${best.tiedCount} of ${best.of})`)];
  };
  const columns = [
    { title: "#", value: (run) => run.best.rank, style: "number rank" },
    nameColumn("Run", (run) => run.name),
    { title: "Best step", value: (run) => run.best.step, style: "number" },
    numberColumn(ranking.name, (run) => run.best.value, {
      style: "number strong",
      highFirst: ranking.sign > 0,
    }),
    ...(range
      ? [{ title: "95% interval", show: ({ best }) => interval(best.low, best.high) }]
      : []),
    ...rangeColumn(ranked, ({ best }) => [best.low, best.value, best.high]),
    {
      title: "Steps not measurably worse",
      value: (run) => run.best.tiedCount,
      show: tied,
      style: "wrap",
    },
  ];
  const levels = ranking.references.map(
    (each) => ` The reference ${each.name} has ${format(each.value)}.`,
  );
  const instead = data.primary
    ? `The primary metric, ${data.primary}, has no values or no known direction, so this one ranks the runs.`
    : "The config names no primary metric, so the first with a known direction ranks the runs.";
  return [
    heading,
    html(
      "p",
      { class: "lead" },
      html("b", {}, `${name}@${best.step}`),
      ` has the best ${ranking.name}: `,
      html("b", {}, format(best.value)),
      html("span", { class: "soft" }, ` (${directionOf(ranking)}).`, levels),
    ),
    data.primary !== ranking.name && note(instead),
    table(columns, ranked, ranked.length > 10 ? 5 : 10),
    hasSeeds && settingsTable(),
  ];
}

function settingsTable() {
  const rows = settingNames
    .map((name) => ({ name, runs: settings.get(name).filter((run) => run.best) }))
    .filter((row) => row.runs.length)
    .map((row) => ({
      ...row,
      mean: number(row.runs[0].best.mean),
      std: number(row.runs[0].best.std),
    }));
  const columns = [
    nameColumn("Setting", (row) => row.name),
    { title: "Seeds", value: (row) => row.runs.length, style: "number" },
    numberColumn("Mean", (row) => row.mean, {
      style: "number strong",
      highFirst: ranking.sign > 0,
    }),
    numberColumn("Standard deviation", (row) => row.std, { show: (row) => format(row.std, 2) }),
    ...rangeColumn(rows, ({ mean, std }) => [mean - std, mean, mean + std]),
  ];
  const card = fill(table(columns, rows, rows.length > 6 ? 5 : 6), { id: "settings" }, []);
  return [note(`By setting: each seed's best ${ranking.name}.`), card];
}

function problemsSection() {
  if (!data.problems.length) return [];
  const states = ["failed", "lost", "stale"].filter((state) => data.counts[state]);
  const state = (row) => html("b", { class: row.state }, row.state);
  const columns = [
    { title: "State", value: (row) => row.state, show: state },
    { title: "Checkpoints", value: (row) => row.where, style: "wrap" },
    nameColumn("Task", (row) => row.task),
    { title: "Reason", value: (row) => row.reason, style: "wrap" },
  ];
  return [
    html("h2", {}, "Missing results"),
    note(
      states.map((each) => `${data.counts[each]} ${each}`).join(", "),
      ". All are listed in status.csv.",
    ),
    table(columns, data.problems, 5),
  ];
}

function runsSection() {
  if (!data.runs.length) return [];
  const holder = html("div");
  const lastStep = (run) => extent(data.metrics.map((m) => m.byRun.get(run.name)?.steps.at(-1)))[1];
  const draw = (which) => {
    const rows = data.runs.map((run) => ({
      ...run,
      step: which === "best" ? run.best?.step : lastStep(run),
    }));
    const valueOf = (metric) => (row) => {
      const curve = metric.byRun.get(row.name);
      return curve?.values[curve.steps.indexOf(row.step)];
    };
    const argument = (title, i) => {
      const numeric = rows.every((row) => typeof (row.arguments[i] ?? 0) === "number");
      return { title, value: (row) => row.arguments[i], style: numeric ? "number" : "name" };
    };
    const columns = [
      nameColumn("Run", (row) => row.name),
      ...data.arguments.map(argument),
      { title: "Step", value: (row) => row.step, style: "number" },
      ...data.metrics.map((m) =>
        numberColumn(m.name.replace("/", "/\n"), valueOf(m), { highFirst: m.sign > 0 }),
      ),
    ];
    put(holder, table(columns, rows, rows.length > 20 ? 12 : 20));
  };
  draw(ranking ? "best" : "latest");
  return [
    html("h2", {}, "Runs"),
    note(
      data.arguments.length ? "The arguments that differ, and every metric." : "Every metric.",
      " Click a header to sort.",
    ),
    ranking &&
      html("div", { class: "controls" }, choice("Checkpoint", ["best", "latest"], "best", draw)),
    holder,
  ];
}

function dropsSection() {
  if (!data.runs.length) return [];
  const heading = html("h2", {}, "Drops");
  if (!data.drops.length) {
    return [
      heading,
      note(
        "No checkpoint is measurably worse than the one before it, in any metric that has per-example scores and a known direction.",
      ),
    ];
  }
  const columns = [
    nameColumn("Run", (drop) => drop.run),
    nameColumn("Metric", (drop) => drop.metric),
    {
      title: "Steps",
      value: (drop) => drop.steps[1],
      show: (drop) => drop.steps.join(" → "),
      style: "number",
    },
    numberColumn("Before", (drop) => drop.values[0]),
    numberColumn("After", (drop) => drop.values[1], { style: "number wrong" }),
    numberColumn("p", (drop) => drop.p, {
      show: ({ p }) => (p < 1e-12 ? "< 1e-12" : format(p, 2)),
    }),
  ];
  const cut =
    data.dropCount > data.drops.length &&
    ` These are the clearest ${data.drops.length} of ${data.dropCount}.`;
  return [
    heading,
    note(
      "Where a checkpoint is measurably worse than the one before it, by a paired test corrected for all the run's comparisons.",
      cut,
    ),
    table(columns, data.drops, 8),
  ];
}
