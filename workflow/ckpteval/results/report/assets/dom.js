"use strict";
// Building elements. Text reaches the page only as text nodes and attribute values.

/** Attributes and children that are false or null are left out. `onclick` adds a listener. */
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value === false || value == null) continue;
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) {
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

function soft(...children) {
  return html("span", { class: "soft" }, children);
}

function tag(text, kind = "") {
  return html("span", { class: `tag ${kind}` }, text);
}

function swatch(colour) {
  return html("span", { class: "swatch", style: `background: ${colour}` });
}
