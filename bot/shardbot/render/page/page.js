"use strict";
// Strings of the report are untrusted: here they only ever become text nodes.
const SIGNS = { correct: "✓", incorrect: "✗", unconfirmed: "!", missing: "?", communicates: "⇄", refuses: "⊘" };
const WIDEST_GRID = 12;
const byId = (id) => document.getElementById(id);
const [search, show] = [byId("search"), byId("show")];
const ops = [...byId("table").tBodies[0].rows].map((row, index) => {
  const button = row.querySelector("button");
  return { row, index, button, name: button.textContent, marks: row.dataset.is.split(" "), drawer: null };
});
let drawers;
let rowLimit = 200; // Laying out every row would make each keystroke lag.

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) made.append(child);
  return made;
}

const link = ([text, address]) => element("p", {}, address ? element("a", { href: `#${address}` }, text) : text);

// The address always says what is on show, so that it can be sent as it is.
function remember(op, cell) {
  const state = { search: search.value, show: show.value, op: op?.name, cell: cell?.key };
  history.replaceState(null, "", `#${new URLSearchParams(Object.entries(state).filter(([, value]) => value))}`);
}

function explain(op, cell, button) {
  op.drawer.querySelector(".explained")?.remove();
  op.drawer.querySelector('[aria-pressed="true"]')?.setAttribute("aria-pressed", "false");
  button.setAttribute("aria-pressed", "true");
  const rule = element("code", {}, cell.outputs && cell.outputs !== "?" ? `${cell.key} → ${cell.outputs}` : cell.key);
  const status = element("span", { className: `tag ${cell.status}` }, cell.status);
  const meaning = element("p", {}, rule, " ", status, " ", byId(`means-${cell.status}`).textContent);
  const panel = element("div", { className: "explained", role: "status" }, meaning, cell.remarks.map(link));
  button.closest(".scroll, .cells").after(panel);
  panel.scrollIntoView({ block: "nearest" });
  remember(op, cell);
}

function cellButton(op, cell, withInputs) {
  const outputs = cell.status === "refuses" || cell.status === "communicates" ? "" : cell.outputs;
  const button = element(
    "button",
    { type: "button", className: `cell ${cell.status}${cell.difference ? " changed" : ""}` },
    element("span", { ariaHidden: "true" }, `${SIGNS[cell.status]} `),
    element("span", { className: "spoken" }, `${cell.status} `),
    [withInputs && cell.key, outputs].filter(Boolean).join(" → "),
    cell.difference ? element("small", {}, cell.difference) : [],
  );
  button.dataset.key = cell.key;
  button.addEventListener("click", () => explain(op, cell, button));
  return button;
}

const list = (op, cells) => element("div", { className: "cells" }, cells.map((cell) => cellButton(op, cell, true)));

const inOrder = (placements) => {
  const key = (placement) => placement.replace(/\bR\b/g, "A").replaceAll("S(", "B(");
  return [...new Set(placements)].sort((a, b) => key(a).localeCompare(key(b), "en", { numeric: true }));
};

// The last input runs across and the others run down. A sample of many inputs' placements is too sparse for that.
function grid(op, cells) {
  const count = cells[0].inputs.length;
  const down = ({ inputs }) => inputs.slice(0, -1).join(", ");
  const across = ({ inputs }) => inputs.at(-1) ?? "";
  const [rows, columns] = [inOrder(cells.map(down)), inOrder(cells.map(across))];
  const isSparse = rows.length * columns.length > 4 * cells.length;
  if (isSparse || columns.length > WIDEST_GRID || meshDims(cells[0]) > 1) return list(op, cells);
  const at = new Map(cells.map((cell) => [`${down(cell)}\n${across(cell)}`, cell]));
  const cellAt = (key) => element("td", {}, at.has(key) ? cellButton(op, at.get(key), false) : []);
  const heading = (scope, name) => element("th", { scope }, name);
  const line = (row) => element("tr", {}, heading("row", row || "Result"), columns.map((c) => cellAt(`${row}\n${c}`)));
  const axes = element(
    "th",
    { className: "axes" },
    element("small", {}, count > 1 ? `Input ${count} →` : "Input →"),
    count > 1 ? element("small", {}, count > 2 ? `Inputs 1–${count - 1} ↓` : "Input 1 ↓") : [],
  );
  const top = element("tr", {}, axes, columns.map((column) => heading("col", column)));
  return element("div", { className: "scroll" }, element("table", { className: "grid" }, top, rows.map(line)));
}

function meshDims({ inputs }) {
  return Math.max(1, ...inputs.map((placement) => (placement.startsWith("[") ? placement.split(", ").length : 1)));
}

function foldedUnless(open, title, content) {
  return element("details", { open }, element("summary", {}, element("h3", {}, title)), content);
}

function drawer(op, { facts, links, rules, cells: packed }) {
  const cells = packed
    .map(([inputs, outputs, status, difference, remarks]) => {
      return { inputs, outputs, status, difference, remarks, key: inputs.join(", ") };
    })
    .sort((a, b) => meshDims(a) - meshDims(b) || a.inputs.length - b.inputs.length);
  const groups = new Map();
  for (const cell of cells) {
    const title = `${cell.inputs.length} input${cell.inputs.length === 1 ? "" : "s"} on a ${meshDims(cell)}-D mesh`;
    groups.has(title) ? groups.get(title).push(cell) : groups.set(title, [cell]);
  }
  // These are listed apart, because in a grid they may lie out of sight.
  const apart = {
    Changed: cells.filter((cell) => cell.difference),
    "Incorrect or unconfirmed": cells.filter((cell) => !cell.difference && /incorrect|unconfirmed/.test(cell.status)),
  };
  const ruleList = element("div", { className: "rules" }, rules.map((rule) => element("code", {}, rule)));
  const content = [
    element("p", { className: "facts" }, facts.join(" · ")),
    element("div", { className: "links" }, links.map(link)),
    ...Object.entries(apart).flatMap(([title, own]) => (own.length ? foldedUnless(true, title, list(op, own)) : [])),
    ...(rules.length ? [foldedUnless(true, "Correct rules", ruleList)] : []),
    ...[...groups].map(([title, own], index) => foldedUnless(index < 3 && meshDims(own[0]) < 2, title, grid(op, own))),
    ...(cells.length ? [link(["How to read a grid", "legend"])] : []),
  ];
  return element("tr", { className: "drawer" }, element("td", { colSpan: 4 }, content));
}

function setOpen(op, open) {
  drawers ??= JSON.parse(byId("drawers").textContent);
  op.drawer?.remove();
  op.drawer = open ? drawer(op, drawers[op.index]) : null;
  if (open) op.row.after(op.drawer);
  op.button.setAttribute("aria-expanded", String(open));
}

// As for --op: a comma list, in which a glob covers a whole name, with or without its namespace and overload.
function matcher(typed) {
  const term = typed.trim().toLowerCase().replace(/^torch\.(ops\.)?|^nn\.functional\./, "").replace("::", ".");
  if (!/[*?[]/.test(term)) return (name) => term.split(/\s+/).every((word) => name.includes(word));
  const pattern = term.replace(/\[!?[\w-]+\]|\*+|\W/g, (part) => {
    if (part.startsWith("*")) return ".*";
    return part === "?" ? "." : part.length > 1 ? part.replace("!", "^") : `\\${part}`;
  });
  try {
    const whole = new RegExp(`^(aten\\.|dtensor\\.)?${pattern}(\\..*)?$`);
    return (name) => whole.test(name);
  } catch {
    return () => false; // A range such as [z-a].
  }
}

function filter() {
  const matchers = search.value.split(",").filter((term) => term.trim()).map(matcher);
  let found = 0;
  for (const op of ops) {
    const isNamed = !matchers.length || matchers.some((matches) => matches(op.name.toLowerCase()));
    op.row.hidden = !isNamed || (show.value && !op.marks.includes(show.value)) || ++found > rowLimit;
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

function unfold(target) {
  for (let node = target; node; node = node.parentElement) if (node.tagName === "DETAILS") node.open = true;
}

function follow(hash) {
  const target = byId(hash.slice(1));
  if (target) {
    unfold(target.querySelector(":scope > details.section") ?? target);
    target.querySelector("summary")?.focus();
    return target.scrollIntoView();
  }
  const state = new URLSearchParams(hash.slice(1));
  const op = ops.find(({ name }) => name === state.get("op"));
  search.value = state.get("search") ?? "";
  show.value = state.get("show") ?? "";
  if (show.selectedIndex < 0) show.value = "";
  filter();
  if (!op) return (search.value || show.value) && byId("ops").scrollIntoView();
  op.row.hidden = false;
  setOpen(op, true);
  op.button.focus({ preventScroll: true });
  op.button.scrollIntoView();
  const cell = [...op.drawer.querySelectorAll(".cell")].find(({ dataset }) => dataset.key === state.get("cell"));
  unfold(cell);
  cell?.click();
}

for (const op of ops) {
  op.button.addEventListener("click", () => {
    setOpen(op, !op.drawer);
    remember(op.drawer && op);
  });
}
for (const control of [search, show]) {
  control.addEventListener("input", () => {
    filter();
    remember();
  });
}
byId("more").addEventListener("click", () => {
  rowLimit = Infinity;
  filter();
});
addEventListener("toggle", draw, { capture: true });
addEventListener("hashchange", () => follow(location.hash));
addEventListener("click", ({ target }) => {
  if (target.matches(".copy")) copy(target);
  if (target.closest("a")?.hash === location.hash) follow(location.hash);
  if (target.closest(".cause > summary")) history.replaceState(null, "", `#${target.closest(".cause").id}`);
});
addEventListener("keydown", (event) => {
  if (event.key === "/" && event.target !== search) {
    event.preventDefault();
    search.focus();
  }
});
filter();
if (ops.length && (ops.length === 1 || ops[0].row.querySelector(".tag"))) setOpen(ops[0], true);
if (location.hash) follow(location.hash);
