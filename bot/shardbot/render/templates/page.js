"use strict";
// Strings of the report are untrusted: here they only ever become text nodes.
const SIGNS = { correct: "✓", incorrect: "✗", missing: "?", communicates: "⇄", refuses: "⊘" };
const byId = (id) => document.getElementById(id);
const search = byId("search");
const ops = [...byId("table").tBodies[0].rows].map((row, index) => {
  const button = row.querySelector("button");
  return { row, index, button, name: button.textContent.toLowerCase(), drawer: null };
});
let details;
let rowLimit = 200; // Laying out every row would make each keystroke lag.

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) made.append(child);
  return made;
}

function outcome(tag, [inputs, outputs, status, before], label = "") {
  const changed = before && before !== status;
  const shown = status === "refuses" || status === "communicates" ? "" : outputs;
  const rule = `${inputs.join(", ")}${outputs && ` → ${outputs}`}`;
  return element(
    tag,
    { className: `cell ${status}${changed ? " changed" : ""}`, title: `${rule}: ${status}` },
    element("span", { ariaHidden: "true" }, `${SIGNS[status]} `),
    element("span", { className: "spoken" }, `${status} `),
    [label, shown].filter(Boolean).join(" → "),
    changed ? element("small", {}, `was ${before}`) : [],
  );
}

const inOrder = (placements) => {
  const key = (placement) => placement.replace(/\bR\b/g, "A").replaceAll("S(", "B(");
  return [...new Set(placements)].sort((a, b) => key(a).localeCompare(key(b), "en", { numeric: true }));
};

// The last input runs across and the others run down. A sample of many inputs' placements is too sparse for that.
function grid(cells) {
  const down = ([inputs]) => inputs.slice(0, -1).join(", ");
  const across = ([inputs]) => inputs.at(-1) ?? "";
  const [rows, columns] = [inOrder(cells.map(down)), inOrder(cells.map(across))];
  if (rows.length * columns.length > 4 * cells.length || columns.length > 16) {
    return element("ul", { className: "cells" }, cells.map((cell) => outcome("li", cell, cell[0].join(", "))));
  }
  const at = new Map(cells.map((cell) => [`${down(cell)}\n${across(cell)}`, cell]));
  const cellAt = (key) => (at.has(key) ? outcome("td", at.get(key)) : element("td", { title: "not sampled" }));
  const heading = (scope, name) => element("th", { scope }, name);
  const line = (row) => element("tr", {}, heading("row", row), columns.map((column) => cellAt(`${row}\n${column}`)));
  const top = element("tr", {}, element("td", {}), columns.map((column) => heading("col", column)));
  return element("div", { className: "scroll", tabIndex: 0 }, element("table", { className: "grid" }, top, rows.map(line)));
}

function drawer({ facts, links, grid: cells }) {
  const groups = new Map();
  for (const cell of [...cells].sort((a, b) => a[0].length - b[0].length)) {
    const count = cell[0].length;
    const mesh = cell[0].some((placement) => placement.startsWith("[")) ? "2-D" : "1-D";
    const title = `${count} input${count === 1 ? "" : "s"} on a ${mesh} mesh`;
    groups.has(title) ? groups.get(title).push(cell) : groups.set(title, [cell]);
  }
  const content = [
    element("p", { className: "facts" }, facts.join(" · ")),
    ...Object.entries(links).map(([anchor, label]) => element("p", {}, element("a", { href: `#${anchor}` }, label))),
    ...[...groups].flatMap(([title, group]) => [element("h3", {}, title), grid(group)]),
  ];
  return element("tr", { className: "drawer" }, element("td", { colSpan: 4 }, content));
}

function toggle(op) {
  details ??= JSON.parse(byId("details").textContent);
  op.drawer?.remove();
  op.drawer = op.drawer ? null : drawer(details[op.index]);
  if (op.drawer) op.row.after(op.drawer);
  op.button.setAttribute("aria-expanded", String(op.drawer !== null));
}

function filter() {
  const words = search.value.toLowerCase().split(/\s+/);
  const kind = byId("show").value;
  let found = 0;
  for (const op of ops) {
    const matches = op.row.dataset.is.includes(kind) && words.every((word) => op.name.includes(word));
    op.row.hidden = !matches || ++found > rowLimit;
    if (op.drawer) op.drawer.hidden = op.row.hidden;
  }
  byId("shown").value = `${found} of ${ops.length}`;
  byId("more").hidden = found <= rowLimit;
}

async function copy(button) {
  const source = button.nextElementSibling;
  const label = (button.dataset.label ??= button.textContent);
  try {
    await navigator.clipboard.writeText(source.textContent);
    button.textContent = "Copied";
  } catch {
    // Plain HTTP has no clipboard.
    getSelection().selectAllChildren(source);
    button.textContent = "Selected: press Ctrl+C";
  }
  setTimeout(() => (button.textContent = label), 2000);
}

// The markup is the template's own, with the report's strings escaped in it.
function draw({ target }) {
  const waiting = target.querySelector(':scope > script[type="text/html"]');
  if (waiting) waiting.outerHTML = waiting.textContent;
}

function reveal(hash) {
  const target = byId(hash.slice(1));
  target?.querySelector(":scope > details")?.setAttribute("open", "");
  for (let node = target; node; node = node.parentElement) if (node.tagName === "DETAILS") node.open = true;
  target?.querySelector("summary")?.focus();
}

for (const op of ops) op.button.addEventListener("click", () => toggle(op));
search.addEventListener("input", filter);
byId("show").addEventListener("change", filter);
byId("more").addEventListener("click", () => {
  rowLimit = Infinity;
  filter();
});
addEventListener("toggle", draw, { capture: true });
addEventListener("hashchange", () => reveal(location.hash));
addEventListener("click", ({ target }) => {
  if (target.matches(".copy")) copy(target);
  if (target.hash) reveal(target.hash);
});
addEventListener("keydown", (event) => {
  if (event.key === "/" && event.target !== search) {
    event.preventDefault();
    search.focus();
  }
});
filter();
if (ops.length && (ops.length === 1 || ops[0].row.querySelector(".tag"))) toggle(ops[0]);
if (location.hash) reveal(location.hash);
