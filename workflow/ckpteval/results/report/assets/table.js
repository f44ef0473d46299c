// A table that sorts by a click on a header. Its first column and its header stay in view.

const COLUMNS_ON_PAPER = 7;

function isBlank(value) {
  return value == null || value === "" || Number.isNaN(value);
}

/** Returns the title by which this table is sorted, and 1 for ascending or -1 for descending. */
function sortingOf(key) {
  const entry = view.sort.find((each) => each.startsWith(`${key}:`))?.slice(key.length + 1);
  return entry ? [entry.slice(1), entry[0] === "-" ? -1 : 1] : [];
}

function sorted(rows, column, sign) {
  const compare = ([a], [b]) => {
    if (isBlank(a) || isBlank(b)) return isBlank(a) - isBlank(b);
    const numeric = typeof a === "number" && typeof b === "number";
    return sign * (numeric ? (a > b) - (a < b) : collator.compare(a, b));
  };
  const pairs = rows.map((row) => [column.value(row), row]);
  return pairs.sort(compare).map(([, row]) => row);
}

function headerOf(key, column) {
  const [title, sign] = sortingOf(key);
  const order = column.title === title && (sign > 0 ? "ascending" : "descending");
  const sort = () => {
    const descending = order ? sign > 0 : column.highFirst;
    const others = view.sort.filter((each) => !each.startsWith(`${key}:`));
    change({ sort: [...others, `${key}:${descending ? "-" : "+"}${column.title}`] });
  };
  const label = column.label ?? column.title;
  return html(
    "th",
    { class: column.style, scope: "col", "aria-sort": order },
    column.value ? button(`sort ${key} ${column.title}`, label, sort) : label,
  );
}

/** Paper cannot scroll, so a wide table is printed in pieces that repeat its first column. */
function piecesOf([first, ...others]) {
  if (!view.printing || others.length <= COLUMNS_ON_PAPER) return [[first, ...others]];
  const pieces = Map.groupBy(others, (_, index) => Math.floor(index / COLUMNS_ON_PAPER));
  return [...pieces.values()].map((piece) => [first, ...piece]);
}

/**
 * A column has a `title`, and the `value` of a row to sort by or how to `show` a row, or both.
 * It may give a row's cell a `shade` from 0 to 1. Columns that are false are left out. At first only `most` rows are shown.
 */
function table(key, givenColumns, rows, most) {
  const columns = givenColumns.filter(Boolean);
  const cell = (column, row) =>
    html(
      "td",
      { class: column.style, style: column.shade && `--shade: ${column.shade(row)}` },
      column.show?.(row) ?? String(column.value?.(row) ?? ""),
    );
  return live(html("div", { class: "card", "data-table": key }), () => {
    const [title, sign] = sortingOf(key);
    const by = columns.find((column) => column.title === title && column.value);
    const [shown, more] = firstOf(key, by ? sorted(rows, by, sign) : rows, most);
    const tableOf = (piece) => {
      const headers = piece.map((column) => headerOf(key, column));
      const cells = (row) => piece.map((column) => cell(column, row));
      const body = shown.map((row) => html("tr", {}, cells(row)));
      return html("table", {}, html("thead", {}, html("tr", {}, headers)), html("tbody", {}, body));
    };
    const tables = piecesOf(columns).map(tableOf);
    return [html("div", { class: "scroll", "data-key": `table ${key}` }, tables), more];
  });
}

/** `named` gives a row's run or group of runs. */
function nameColumn(title, named = (row) => row) {
  const value = (row) => named(row).name;
  return { title, value, show: (row) => nameLabel(named(row)), style: "name" };
}

/** A first column whose rows are not runs. */
function textColumn(title, value) {
  return { title, value, show: (row) => html("div", {}, value(row)), style: "name" };
}

function numberColumn(title, value, more = {}) {
  const read = (row) => number(value(row));
  return { title, value: read, show: (row) => format(read(row)), style: "number", ...more };
}

/** `estimate` gives a row's estimate of the metric, or null. A mean may say how many `seeds`. */
function estimateColumn(title, metric, estimate, more = {}) {
  const show = (row) => {
    const found = estimate(row);
    if (!found) return "";
    const text = html("span", { title: uncertaintyOf(found) }, formatEstimate(found));
    return [text, found.seeds && soft(` n=${found.seeds}`)];
  };
  const highFirst = metric?.sign > 0;
  return numberColumn(title, (row) => estimate(row)?.value, { show, highFirst, ...more });
}

/** Each row's estimate on one scale, so that overlaps can be seen. */
function rangeColumn(rows, estimate) {
  const ends = (row) => ["low", "value", "high"].map((key) => number(estimate(row)[key]));
  const [least, most] = extent(rows.flatMap(ends));
  const at = (value) => 5 + (130 * (Math.min(value, most) - least)) / (most - least || 1);
  const show = (row) => {
    const [low, value, high] = ends(row).map(at);
    return svg(
      "svg",
      { width: 140, height: 14, color: row.colour, "aria-hidden": true },
      Number.isFinite(low + high) && svg("path", { d: `M${low},7H${high}` }),
      Number.isFinite(value) && svg("circle", { cx: value, cy: 7, r: 3.5 }),
    );
  };
  return rows.length > 1 && !view.printing && { title: "", show, style: "range" };
}
