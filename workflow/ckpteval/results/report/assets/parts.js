// Parts of the page that follow the view. A part is built again when a key that it read changes,
// so what the page shows cannot disagree with its controls.

const MOMENT = 30; // in milliseconds: how long building may hold up the next frame
const parts = new Set();
/** Slow parts that are out of date. Those in sight are built first, the others one by one. */
const waiting = new Set();
let timer = null;

/**
 * Runs `update` now, and whenever the view's keys that it read change.
 * A part that `measures` its node has to wait until that is on the page.
 */
function follow(node, update, { slow = false, measures = false } = {}) {
  const part = { node, update, slow, keys: new Set() };
  parts.add(part);
  if (measures) waiting.add(part);
  else refresh(part);
  return node;
}

/** A node whose children `build` returns. */
function live(node, build, options) {
  return follow(node, () => put(node, build()), options);
}

function refresh(part) {
  const outer = keysRead;
  waiting.delete(part);
  keysRead = part.keys = new Set();
  part.update();
  keysRead = outer;
}

function isInSight({ node }) {
  const { top, bottom } = node.getBoundingClientRect();
  return bottom > 0 && top < innerHeight;
}

/** Builds as many of these parts as fit in a moment, and comes back for the rest of the waiting. */
function refreshSome(some = [...waiting].filter(isInSight)) {
  const deadline = state.printing ? Infinity : performance.now() + MOMENT;
  for (const part of some) {
    if (performance.now() < deadline) refresh(part);
  }
  const next = () => {
    const inSight = [...waiting].filter(isInSight);
    keepingPlace(() => refreshSome(inSight.length ? inSight : [...waiting].slice(0, 1)));
  };
  document.body.ariaBusy = waiting.size > 0;
  clearTimeout(timer);
  if (waiting.size) timer = setTimeout(next, MOMENT);
}

/** Elements that have a `data-key` keep the focus and their scrolling when they are built again. */
function keepingPlace(action) {
  const keyed = (key) => document.querySelector(`[data-key="${CSS.escape(key)}"]`);
  const focused = document.activeElement?.dataset.key;
  const scrolled = [...document.querySelectorAll(".scroll[data-key]")]
    .map(({ dataset, scrollLeft, scrollTop }) => [dataset.key, scrollLeft, scrollTop])
    .filter(([, left, top]) => left || top);
  action();
  for (const [key, left, top] of scrolled) keyed(key)?.scrollTo(left, top);
  if (focused) keyed(focused)?.focus({ preventScroll: true });
}

addEventListener("viewchange", ({ detail: keys }) => {
  keepingPlace(() => {
    // A part comes before those inside it, which are gone once it has been built again.
    for (const part of [...parts]) {
      if (!part.node.isConnected) [parts, waiting].forEach((set) => set.delete(part));
      else if (!keys.some((key) => part.keys.has(key))) continue;
      else if (part.slow) waiting.add(part);
      else refresh(part);
    }
    refreshSome(state.printing ? [...waiting] : undefined);
  });
});
