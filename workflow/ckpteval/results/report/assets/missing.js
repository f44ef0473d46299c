// The results that are missing, why, and what to do.

function missingCounts() {
  const states = new Set(data.missing.map((row) => row.state));
  return [...states].map((each) => `${grouped(data.counts[each])} ${each}`).join(", ");
}

/** For the top of the page, since a checkpoint without a result may be the best. */
function missingNotice() {
  if (!data.missing.length) return null;
  const text = `Some results are missing: ${missingCounts()}. `;
  return html("p", { class: "notice" }, text, sectionLink("missing", "See why, and what to do."));
}

function missingSection() {
  if (!data.missing.length) return [];
  const remedy = (row) => [
    row.remedy,
    row.command && copyable(row.command),
    row.log && note("The whole error is in ", html("code", {}, row.log)),
  ];
  const columns = [
    { title: "Checkpoints", value: (row) => row.checkpoints, style: "wrap short" },
    { title: "State", value: (row) => row.state, show: (row) => tag(row.state, row.state) },
    { title: "Tasks", value: (row) => row.tasks, style: "wrap short" },
    { title: "Cause", value: (row) => row.cause, style: "wrap" },
    { title: "What to do", show: remedy, style: "wrap" },
  ];
  return [
    heading("Missing results"),
    note(
      `${missingCounts()}. Each is listed in status.csv.`,
      data.missingLeftOut > 0 &&
        ` This table leaves out ${count(data.missingLeftOut, "more row")}.`,
    ),
    table("missing", columns, data.missing, 8),
  ];
}
