// Buttons, menus and fields. Each shows a part of the view, and changes it.

function button(key, label, onclick, attributes = {}) {
  return html("button", { "data-key": key, onclick, ...attributes }, label);
}

function link(key, label, onclick) {
  return button(key, label, onclick, { class: "link" });
}

/** Buttons of which one is pressed. Each option is a value and its label. */
function buttons(name, options, chosen, onChoose, key = name) {
  const each = ([value, label]) =>
    button(`${key} ${value}`, label, () => onChoose(value), {
      "aria-pressed": String(value === chosen),
    });
  return html("div", { class: "switch", role: "group", "aria-label": name }, options.map(each));
}

function menu(name, options, chosen, onChoose, key = name) {
  const each = ([value, label]) => html("option", { value, selected: value === chosen }, label);
  const onchange = (event) => onChoose(event.target.value);
  const attributes = { "aria-label": name, "data-key": key, autocomplete: "off", onchange };
  return html("select", attributes, options.map(each));
}

/** Options whose labels are their values. */
function plainOptions(values) {
  return values.map((value) => [value, value]);
}

function labelled(name, control) {
  return html("div", { class: "labelled" }, soft(name), control);
}

/** `isChecked` reads the view. */
function checkbox(key, label, isChecked, onToggle) {
  const onchange = () => onToggle(box.checked);
  const box = html("input", { type: "checkbox", "data-key": key, autocomplete: "off", onchange });
  follow(box, () => (box.checked = isChecked()));
  return html("label", { class: "check" }, box, label);
}

function viewCheckbox(key, label) {
  const onToggle = (checked) => change({ [key]: checked });
  return checkbox(key, label, () => view[key], onToggle);
}

/** A field for one of the view's texts. Typing in it also sets the keys in `also`. */
function field(key, name, attributes = {}, also = {}) {
  const input = html("input", {
    type: "search",
    placeholder: name,
    "aria-label": name,
    autocomplete: "off",
    oninput: () => change({ [key]: input.value, ...also }),
    ...attributes,
  });
  return follow(input, () => input.value === view[key] || (input.value = view[key]));
}

function controlRow(...controls) {
  return html("div", { class: "controls" }, controls);
}

/** A section's title, with its controls beside it. */
function heading(title, ...controls) {
  return html("div", { class: "heading" }, html("h2", {}, title), controlRow(controls));
}

/** The URL's fragment holds the view, so a link to a section must not replace it. */
function sectionLink(id, label) {
  const onclick = (event) => {
    const section = document.getElementById(id);
    event.preventDefault();
    change({ section: id });
    section.scrollIntoView();
    fill(section, { tabindex: -1 }, []).focus({ preventScroll: true });
  };
  return html("a", { href: `#section=${id}`, onclick }, label);
}

/** Returns the first items, or all once the reader has asked, and the button with which to ask. */
function firstOf(key, items, most) {
  // The button would take as much room as the last one or two.
  if (items.length <= most + 2) return [items, null];
  const isWhole = view.expanded.includes(key);
  const label = isWhole ? "Show fewer" : `Show all ${grouped(items.length)}`;
  const onclick = () => change({ expanded: toggled(view.expanded, [key], !isWhole) });
  const more = view.printing
    ? !isWhole && note(`These are the first ${most} of ${items.length}.`)
    : button(`more ${key}`, label, onclick, { class: "link more" });
  return [isWhole ? items : items.slice(0, most), more];
}

function copyButton(text, label = "Copy") {
  const copy = async ({ target }) => {
    try {
      await navigator.clipboard.writeText(text);
      put(target, "Copied");
      setTimeout(() => put(target, label), 1500);
    } catch {
      prompt("Copy this:", text); // a page that comes over plain HTTP has no clipboard
    }
  };
  return html("button", { class: "link copy", title: text, onclick: copy }, label);
}

function copyable(text) {
  return html("div", { class: "copyable" }, html("code", {}, text), copyButton(text));
}
