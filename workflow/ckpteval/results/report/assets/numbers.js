// Writing numbers, and a little arithmetic. A number is rounded here, and nowhere else.

const MOST_DIGITS = 6; // the data has one more
const PLAIN_DIGITS = 4; // of a value that has no interval
const collator = new Intl.Collator("en", { numeric: true });

/** Infinity arrives as text, and what is missing as null. */
function number(value) {
  return value == null ? NaN : Number(value);
}

function magnitude(value) {
  return Math.floor(Math.log10(Math.abs(value)));
}

/** Writes a value down to the second digit of `margin`, which is how uncertain the value is. */
function format(given, margin = NaN, plainDigits = PLAIN_DIGITS) {
  const value = number(given);
  if (Number.isNaN(value)) return "";
  if (!Number.isFinite(value)) return value > 0 ? "∞" : "-∞";
  const isUncertain = margin > 0 && margin < Infinity;
  const first = magnitude(value || margin);
  if (!isUncertain && Number.isInteger(value) && !(first >= MOST_DIGITS)) return grouped(value);
  const supported = isUncertain ? first - magnitude(margin) + 2 : plainDigits;
  const digits = Math.min(MOST_DIGITS, supported);
  const decimals = digits - 1 - first;
  if (first >= MOST_DIGITS || (first < -4 && decimals > MOST_DIGITS)) {
    return value ? value.toExponential(Math.max(0, digits - 1)).replace("+", "") : "0";
  }
  if (decimals > 0) return value.toFixed(decimals).replace(/^-(?=[0.]+$)/, "");
  return grouped(Number(value.toPrecision(Math.max(1, isUncertain ? digits : first + 1))));
}

function grouped(value) {
  return value.toLocaleString("en-US", { maximumFractionDigits: 20 });
}

/** An estimate has a `value`, and perhaps an interval from `low` to `high`. */
function marginOf({ low, high }) {
  return (number(high) - number(low)) / 2;
}

function formatEstimate(estimate) {
  return format(estimate.value, marginOf(estimate));
}

function formatInterval(estimate) {
  if (Number.isNaN(number(estimate.low))) return "";
  const ends = [estimate.low, estimate.high].map((end) => format(end, marginOf(estimate)));
  return ends.join(" to ");
}

/** The standard deviation of a mean over seeds, or else the interval. */
function uncertaintyOf(estimate) {
  return estimate.std >= 0 ? `± ${format(estimate.std, estimate.std)}` : formatInterval(estimate);
}

/** Writes 2500000 as 2.5M. */
function compact(given, digits = 10) {
  const value = Number(given.toPrecision(digits));
  const size = Math.abs(value);
  if (size >= 1e15 || (size > 0 && size < 1e-3)) return value.toExponential().replace("+", "");
  const thousands = size < 1e3 ? 0 : Math.floor(magnitude(value) / 3);
  const scaled = String(Number((value / 1e3 ** thousands).toPrecision(digits)));
  return thousands && scaled.length <= 5 ? scaled + " kMBT"[thousands] : String(value);
}

/** Reads 2.5M or 2,500,000. It returns NaN for anything else. */
function parseCompact(text) {
  const [, digits, unit] = text
    .replaceAll(",", "")
    .trim()
    .match(/^(.*?)([kmbt]?)$/is);
  return digits ? Number(`${digits}${unit && `e${3 * " kmbt".indexOf(unit.toLowerCase())}`}`) : NaN;
}

function count(amount, noun) {
  return `${grouped(amount)} ${noun}${amount === 1 ? "" : "s"}`;
}

function someOf(texts, most) {
  const more = texts.length > most ? ` and ${texts.length - most} more` : "";
  return texts.slice(0, most).join(", ") + more;
}

function sum(values) {
  return values.reduce((a, b) => a + b, 0);
}

function median(values) {
  const ordered = values.toSorted((a, b) => a - b);
  const middle = (ordered.length - 1) / 2;
  return (ordered[Math.floor(middle)] + ordered[Math.ceil(middle)]) / 2;
}

/** The mean as an estimate, whose interval is one sample standard deviation each way. */
function spreadOf(values) {
  // A sum's rounding would give equal values a tiny deviation, and so six digits.
  const value = values.every((each) => each === values[0])
    ? values[0]
    : sum(values) / values.length;
  const std = Math.sqrt(sum(values.map((each) => (each - value) ** 2)) / (values.length - 1));
  return { value, std, low: value - std, high: value + std };
}

/** The least and the greatest of the finite values. */
function extent(values) {
  let [least, most] = [Infinity, -Infinity];
  for (const value of values) {
    if (!Number.isFinite(value)) continue;
    if (value < least) least = value;
    if (value > most) most = value;
  }
  return [least, most];
}

/** The item whose `measure` is the least. */
function leastBy(items, measure) {
  let [found, least] = [items[0], Infinity];
  for (const item of items) {
    const value = measure(item);
    if (value < least) [found, least] = [item, value];
  }
  return found;
}
