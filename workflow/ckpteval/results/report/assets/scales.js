// Scales, which turn values into places on a chart and choose its ticks.

/** Round ticks, at most about `most` of them and at least `smallest` apart. */
function linearTicks(low, high, most, smallest = 0) {
  const rough = Math.max(smallest, (high - low) / most);
  const power = 10 ** magnitude(rough);
  const gap = [1, 2, 5, 10].find((factor) => factor * power >= rough) * power;
  const first = Math.ceil(low / gap);
  const length = Math.floor(high / gap + 1e-9) - first + 1;
  return Array.from({ length: Math.min(length, 30) }, (_, i) => (first + i) * gap);
}

function logTicks(low, high, most, smallest = 0) {
  if (high / low < 5) return linearTicks(low, high, most, smallest);
  const powers = linearTicks(Math.log10(low) - 1, Math.log10(high), most + 1, 1);
  const within = (factors) =>
    powers
      .flatMap((power) => factors.map((factor) => factor * 10 ** power))
      .filter((tick) => tick >= low * 0.9999 && tick <= high * 1.0001);
  const denser = high / low < 1e4 ? [within([1, 2, 5]), within([1, 3])] : [];
  return denser.find((ticks) => ticks.length <= most + 1) ?? within([1]);
}

/** `places` are the points' steps, epochs or tokens. `zoom` has the ends that the reader chose. */
function horizontalScale(places, zoom, { left, right }, { isLog, isWhole }) {
  const [first, last] = extent(places).map((end, i) => (Number.isNaN(zoom[i]) ? end : zoom[i]));
  const has = (place) => place >= first && place <= last;
  if (!(first < last)) return { at: () => (left + right) / 2, ticks: [first], has };
  const [most, smallest] = [Math.floor((right - left) / 56), isWhole ? 1 : 0];
  let [forward, back, ticks] = [Number, Number, linearTicks(first, last, most, smallest)];
  if (isLog && last > 0) {
    // Step 0 has no logarithm, so it is drawn a little before the first step that has.
    const [least] = extent([first, ...places, last].filter((place) => place > 0 && has(place)));
    const zero = Math.log(least) - Math.max(0.5, Math.log(last / least) / 8);
    forward = (place) => (place > 0 ? Math.log(place) : zero);
    back = Math.exp;
    const above = least < last ? logTicks(least, last, most, smallest) : [last];
    ticks = first > 0 ? above : [0, ...above];
  }
  const [start, slope] = [forward(first), (right - left) / (forward(last) - forward(first))];
  return {
    at: (place) => left + (forward(place) - start) * slope,
    placeAt: (across) => back(start + (across - left) / slope),
    ticks,
    has,
  };
}

/** It fits the values, and their bands' `edges` as far as that does not flatten the curves. */
function verticalScale(values, edges, { bottom, top }, isLog) {
  const [forward, back] = isLog ? [Math.log, Math.exp] : [Number, Number];
  const [least, most] = extent(values.map(forward));
  const isFlat = most - least <= 1e-9 * Math.abs(most);
  const reach = isFlat ? Math.abs(most) || 1 : most - least;
  const [lowest, highest] = extent([least, most, ...extent(edges.map(forward))]);
  let [low, high] = [Math.max(lowest, least - reach), Math.min(highest, most + reach)];
  const padding = 0.05 * Math.max(high - low, isFlat ? reach : 0);
  [low, high] = [low - padding, Math.min(high + padding, forward(Number.MAX_VALUE))];
  const at = (value) => {
    const share = isLog && value <= 0 ? 0 : (forward(value) - low) / (high - low);
    // What lies outside is clipped, but a browser cannot draw to infinity.
    return bottom + Math.min(50, Math.max(-50, share)) * (top - bottom);
  };
  return { at, ticks: (isLog ? logTicks : linearTicks)(back(low), back(high), 6) };
}
