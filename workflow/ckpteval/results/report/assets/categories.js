// A metric for each of its task's categories, with the chosen runs side by side.

const RUNS_SIDE_BY_SIDE = 8;
const categoriesByMetric = Map.groupBy(
  data.metrics.filter((metric) => metric.whole),
  (metric) => metric.whole,
);

function categorisedMetric() {
  const metrics = [...categoriesByMetric.keys()];
  return (
    metrics.find((each) => each.name === view.category) ??
    metrics.find((each) => each === ranking) ??
    metrics[0]
  );
}

function categoriesSection() {
  if (!categoriesByMetric.size) return [];
  const names = plainOptions([...categoriesByMetric.keys()].map((metric) => metric.name));
  const choose = (category) => change({ category });
  const controls = () => [
    labelled("Metric", menu("Metric by category", names, categorisedMetric().name, choose)),
    checkpointButtons("categories at"),
  ];
  return [
    heading("Categories", live(controlRow(), controls)),
    live(note(), () => {
      const { name, sign } = categorisedMetric();
      return `${name} at ${checkpointShown()}. A stronger colour is a ${sign ? "better" : "higher"} value.`;
    }),
    live(html("div"), categoriesTable, { slow: true }),
  ];
}

function categoriesTable() {
  const whole = categorisedMetric();
  const rows = [whole, ...categoriesByMetric.get(whole)];
  const [groups, more] = firstOf("category runs", shownGroups(), RUNS_SIDE_BY_SIDE);
  const valueOf = (metric, group) => groupEstimate(metric, group)?.value;
  const [least, most] = extent(rows.flatMap((row) => groups.map((group) => valueOf(row, group))));
  const shade = (value) => (whole.sign < 0 ? most - value : value - least) / (most - least) || 0;
  const runColumn = (group) =>
    estimateColumn(group.name, whole, (row) => groupEstimate(row, group), {
      label: nameLabel(group),
      shade: (row) => Math.min(1, shade(valueOf(row, group))),
    });
  const columns = [
    textColumn("Category", (row) => row.category ?? "all categories"),
    numberColumn("Examples", (row) => row.examples),
    ...groups.map(runColumn),
  ];
  return [table("categories", columns, rows, 15), more && note("Runs: ", more)];
}
