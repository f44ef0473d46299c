// What the model wrote, side by side across steps.

function samplesSection() {
  if (!data.samples.length) return [];
  const holder = html("div", { class: "card scroll" });
  const menu = (key, label) => {
    const names = [...new Set(data.samples.map((each) => each[key]))];
    const options = names.map((name) => html("option", { value: name }, name));
    return html("select", { "aria-label": label, onchange: () => draw() }, options);
  };
  const [runs, tasks] = [menu("run", "Run"), menu("task", "Task")];
  const draw = () => {
    const found = data.samples.find((each) => each.run === runs.value && each.task === tasks.value);
    put(
      holder,
      found ? samplesTable(found) : html("table", {}, html("td", {}, "This run has none.")),
    );
  };
  draw();
  return [
    html("h2", {}, "Generations"),
    note("The first examples, at a few steps. A tick marks an exact match."),
    html("div", { class: "controls" }, runs, tasks),
    holder,
  ];
}

function samplesTable({ run, steps, examples }) {
  const best = data.runs.find((each) => each.name === run).best?.step;
  const titles = [
    "Prompt",
    "Target",
    ...steps.map((step) => `Step ${step}${step === best ? " (best)" : ""}`),
  ];
  const output = ([text, right]) =>
    html(
      "td",
      { class: right && "hit" },
      right && html("span", { class: "right" }, "✓"),
      text.trim() ? text : html("i", { class: "soft" }, "nothing"),
    );
  const rows = examples.map(({ prompt, target, outputs }) =>
    html("tr", {}, html("td", {}, prompt), html("td", {}, target), outputs.map(output)),
  );
  const head = html(
    "tr",
    {},
    titles.map((title) => html("th", {}, title)),
  );
  return html("table", {}, html("thead", {}, head), html("tbody", {}, rows));
}
