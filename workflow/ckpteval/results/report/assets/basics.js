"use strict";
// The data, and building blocks. Text reaches the page only as text nodes and attribute values.

const data = JSON.parse(document.getElementById("data").textContent);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value);
  }
  for (const child of children.flat(2)) {
    if (child !== false && child != null) node.append(child);
  }
  return node;
}

function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function put(node, ...children) {
  node.replaceChildren();
  return fill(node, {}, children);
}

function note(...children) {
  return html("p", { class: "note" }, children);
}

function swatch(colour) {
  return html("span", { class: "swatch", style: `background: ${colour}` });
}

/** Buttons of which one is pressed. */
function choice(label, options, chosen, onChange) {
  const buttons = options.map((option) => {
    const onclick = () => {
      buttons.forEach((each, i) => each.setAttribute("aria-pressed", options[i] === option));
      onChange(option);
    };
    return html("button", { "aria-pressed": String(option === chosen), onclick }, option);
  });
  const attributes = { class: "switch", role: "group", "aria-label": label };
  return html("div", attributes, html("span", {}, label), buttons);
}

/** Infinity arrives as text, and what is missing as null. */
function number(value) {
  return value == null ? NaN : Number(value);
}

function format(given, digits = 4) {
  const value = number(given);
  const size = Math.abs(value);
  if (Number.isNaN(value)) return "";
  if (size === Infinity) return value > 0 ? "∞" : "-∞";
  if (size >= 1e7 || (size > 0 && size < 1e-4)) return value.toExponential(digits - 1);
  if (size >= 10 ** (digits - 1)) return Math.round(value).toLocaleString("en-US");
  return value.toPrecision(digits);
}

function interval(low, high) {
  return Number.isNaN(number(low)) ? "" : `${format(low)} to ${format(high)}`;
}

function count(amount, noun) {
  return `${amount.toLocaleString("en-US")} ${noun}${amount === 1 ? "" : "s"}`;
}

function groupBy(items, key) {
  const groups = new Map();
  for (const item of items) {
    if (!groups.has(key(item))) groups.set(key(item), []);
    groups.get(key(item)).push(item);
  }
  return groups;
}

function extent(values) {
  const finite = values.filter(Number.isFinite);
  const pick = (choose, start) => finite.reduce((a, b) => choose(a, b), start);
  return [pick(Math.min, Infinity), pick(Math.max, -Infinity)];
}
