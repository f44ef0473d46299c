// Putting the page together.

const SECTIONS = {
  best: bestSection,
  curves: curvesSection,
  ranking: rankingSection,
  runs: runsSection,
  categories: categoriesSection,
  signal: signalSection,
  drops: dropsSection,
  missing: missingSection,
  examples: examplesSection,
};

function buildHeader() {
  const states = Object.entries(data.counts).map(([name, n]) => `${grouped(n)} ${name}`);
  const totals = [
    count(data.runs.length, "run"),
    count(data.checkpoints, "checkpoint"),
    states.length && `results: ${states.join(", ")}`,
    data.newest && `newest from ${data.newest.slice(0, 16).replace("T", " ")} UTC`,
  ];
  document.title = `${data.title}: checkpoint evaluation`;
  put(document.querySelector("h1"), "Checkpoint evaluation", soft(` · ${data.title}`));
  put(document.getElementById("totals"), totals.filter(Boolean).join(" · "));
  put(
    document.querySelector("footer"),
    `Made by ckpteval ${data.version}, with the CSV tables beside this file.`,
  );
}

function buildPage() {
  buildHeader();
  put(document.getElementById("sidebar"), sidebar());
  for (const [id, build] of Object.entries(SECTIONS)) {
    const section = put(document.getElementById(id), build());
    const title = section.querySelector("h2")?.textContent;
    if (title) document.querySelector("nav").append(sectionLink(id, title));
  }
  // After a reload or Back, the browser itself returns to where the reader was.
  const isNew = performance.getEntriesByType("navigation")[0]?.type === "navigate";
  if (isNew && Object.hasOwn(SECTIONS, view.section))
    document.getElementById(view.section).scrollIntoView();
  refreshSome();
}

buildPage();
