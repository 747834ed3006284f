// An op's drawer: its cells as grids or lists, and the explanation of the selected one.
const SIGNS = { correct: "✓", incorrect: "✗", unconfirmed: "!", missing: "?", communicates: "⇄", refuses: "⊘" };
const WIDEST_GRID = 12;
const MOST_BANDS = 4;
let selected = null;

function remark([text, link, address]) {
  return element("p", {}, text && `${text} `, link ? element("a", { href: `#${address}` }, link) : []);
}

function meshDims({ inputs }) {
  return Math.max(1, ...inputs.map((placement) => (placement.startsWith("[") ? placement.split(", ").length : 1)));
}

function ruleText({ title, inputs, outputs }) {
  const left = [title, inputs.join(", ")].filter(Boolean).join(": ");
  return [left, outputs].filter(Boolean).join(" → ");
}

// A narrow cell may break `NotImplementedError` between its words.
const breakable = (text) => text.split(/\B(?=[A-Z][a-z])/).flatMap((part) => [element("wbr", {}), part]).slice(1);

function cellButton(group, cell, withInputs) {
  const outputs = cell.status === "refuses" || cell.status === "communicates" ? "" : cell.outputs;
  const button = element(
    "button",
    { type: "button", className: `cell ${cell.status}${cell.difference ? " changed" : ""}`, ariaExpanded: "false" },
    element("span", { ariaHidden: "true" }, `${SIGNS[cell.status]}\u00a0`),
    element("span", { className: "spoken" }, `${cell.status} `),
    withInputs ? ruleText({ ...cell, outputs }) : outputs,
    [cell.caption, cell.difference].filter(Boolean).map((note) => element("small", {}, breakable(note))),
  );
  button.dataset.key = cell.key;
  button.addEventListener("click", () => {
    const isNew = selected?.button !== button;
    const top = button.getBoundingClientRect().top;
    isNew ? select(group, cell) : deselect();
    remember({ op: group.op.name, cell: isNew && cell.key });
    scrollBy(0, button.getBoundingClientRect().top - top); // The last explanation may have stood above it.
    showSelected();
  });
  return button;
}

function list(group) {
  return element("div", { className: "cells" }, group.cells.map((cell) => cellButton(group, cell, true)));
}

// R comes first, then shards, then partials.
const sortKey = (placements) => placements.replace(/\bR\b/g, "A").replaceAll("S(", "B(");
const collator = new Intl.Collator("en", { numeric: true });
const byPlacement = (a, b) => collator.compare(sortKey(a), sortKey(b));
const inOrder = (placements) => [...new Set(placements)].sort(byPlacement);

// The last input runs across, and the others run down.
const down = ({ title, inputs }) => ruleText({ title, inputs: inputs.slice(0, -1) });
const across = ({ inputs }) => inputs.at(-1);

function axes({ cells, names }) {
  const count = cells[0].inputs.length;
  const numbered = count > 2 ? `inputs 1–${count - 1}` : "input 1";
  const others = count < 2 ? "" : names ? names.slice(0, -1).join(", ") : numbered;
  const rows = [cells.some(({ title }) => title) && "call", others].filter(Boolean).join(": ");
  const columns = names?.at(-1) ?? (count > 1 ? `input ${count}` : "input");
  const labels = [`${columns}\u00a0→`, rows && `${rows}\u00a0↓`].filter(Boolean);
  return element("th", { className: "axes" }, labels.map((label) => element("small", {}, label)));
}

function grid(group, columns) {
  const cells = group.cells.filter((cell) => columns.includes(across(cell)));
  const at = new Map(cells.map((cell) => [`${down(cell)}\n${across(cell)}`, cell]));
  const cellAt = (key) => element("td", {}, at.has(key) ? cellButton(group, at.get(key), false) : []);
  const heading = (scope, name) => element("th", { scope }, name);
  const line = (row) => element("tr", {}, heading("row", row || "Result"), columns.map((c) => cellAt(`${row}\n${c}`)));
  const head = element("thead", {}, element("tr", {}, axes(group), columns.map((column) => heading("col", column))));
  return element("table", { className: "grid" }, head, element("tbody", {}, inOrder(cells.map(down)).map(line)));
}

// A sample of many inputs' placements is too sparse for a grid.
function suitsAGrid({ cells, isApart }) {
  if (isApart || !cells[0].inputs.length || meshDims(cells[0]) > 1) return false;
  const [rows, columns] = [down, across].map((axis) => new Set(cells.map(axis)).size);
  return columns <= WIDEST_GRID && rows * columns <= 4 * cells.length;
}

// Nothing scrolls sideways, which would hide cells and keep the labels from sticking. A wide grid is cut into bands.
function layOut(group) {
  const { box } = group;
  if (!group.fold.open || group.width === box.clientWidth) return;
  group.width = box.clientWidth;
  const columns = suitsAGrid(group) ? inOrder(group.cells.map(across)) : [];
  for (let bands = 1; bands <= Math.min(MOST_BANDS, columns.length); bands++) {
    const size = Math.ceil(columns.length / bands);
    const starts = [...columns.keys()].filter((index) => index % size === 0);
    box.replaceChildren(...starts.map((start) => grid(group, columns.slice(start, start + size))));
    if (box.scrollWidth <= box.clientWidth) return;
  }
  box.replaceChildren(list(group));
}

function layOutDrawers() {
  for (const op of ops) if (op.drawer && !op.drawer.hidden) op.groups.forEach(layOut);
  if (selected && !selected.button.isConnected) select(selected.group, selected.cell);
}

function explanation(op, cell) {
  const inputs = cell.inputs.map((placement, index) => (op.names[index] ? `${op.names[index]}: ` : "") + placement);
  const rule = element("code", {}, ruleText({ ...cell, inputs }));
  const status = element("span", { className: `tag ${cell.status}` }, cell.status);
  const meaning = element("p", {}, rule, " ", status, " ", byId(`means-${cell.status}`).textContent);
  return element("div", { className: "explained", role: "status" }, meaning, cell.remarks.map(remark));
}

function deselect() {
  selected?.panel.remove();
  selected?.button.setAttribute("aria-expanded", "false");
  selected = null;
}

// The explanation goes right under the cell's line, so that both are in sight.
function select(group, cell) {
  deselect();
  group.fold.open = true;
  layOut(group);
  const button = [...group.box.querySelectorAll(".cell")].find(({ dataset }) => dataset.key === cell.key);
  const row = button.closest(".grid tr");
  let [last, panel] = [row ?? button, explanation(group.op, cell)];
  if (row) panel = element("tr", {}, element("td", { colSpan: row.cells.length }, panel));
  else while (last.nextElementSibling?.offsetTop === button.offsetTop) last = last.nextElementSibling;
  last.after(panel);
  button.setAttribute("aria-expanded", "true");
  selected = { group, cell, button, panel };
}

// A browser takes what lies under a table's sticky header to be in sight.
function bringInSight(button) {
  button.style.scrollMarginTop = `${button.closest("table").tHead.offsetHeight}px`;
  button.scrollIntoView({ block: "nearest" });
}

function showSelected() {
  if (!selected) return;
  selected.panel.scrollIntoView({ block: "nearest" });
  bringInSight(selected.button);
}

function foldedUnless(open, title, content) {
  return element("details", { open }, element("summary", {}, element("h3", {}, title)), content);
}

function cellGroup(op, cells, { title, open, names, isApart }) {
  const box = element("div", { className: "group" });
  return { op, cells, names, isApart, box, fold: foldedUnless(open, title, box), width: null };
}

// These are listed first, because the grids below may be long or folded.
function groupsApart(op, cells) {
  const isWrong = ({ status }) => status === "incorrect" || status === "unconfirmed";
  const apart = {
    Changed: cells.filter((cell) => cell.difference).sort((a, b) => isWrong(b) - isWrong(a)),
    "Incorrect or unconfirmed": cells.filter((cell) => !cell.difference && isWrong(cell)),
  };
  return Object.entries(apart)
    .filter(([, own]) => own.length)
    .map(([title, own]) => cellGroup(op, own, { title, open: true, isApart: true }));
}

function groupsByInputs(op, cells) {
  const alike = new Map();
  for (const cell of cells) {
    const shape = `${cell.inputs.length} ${meshDims(cell)}`;
    alike.has(shape) ? alike.get(shape).push(cell) : alike.set(shape, [cell]);
  }
  return [...alike.values()].map((own, index) => {
    const [count, dims] = [own[0].inputs.length, meshDims(own[0])];
    const names = count <= op.names.length ? op.names.slice(0, count) : null;
    const inputs = names?.join(", ") ?? `${count} input${count === 1 ? "" : "s"}`;
    const title = count ? `${inputs} on a ${dims}-D mesh` : "No placed input";
    return cellGroup(op, own, { title, names, open: index === 0 || (index < 3 && dims < 2) });
  });
}

// Gives the op its `drawer`, whose `groups` of cells are laid out once it is in the page.
function makeDrawer(op, { facts, links, redCells, rules, names, cells: packed, remarks }) {
  const cells = packed
    .map(([key, title, inputs, outputs, status, caption, difference, said]) => {
      const placed = outputs === "?" || outputs === "()" ? "" : outputs;
      return { key, title, inputs, outputs: placed, status, caption, difference, remarks: said.map((n) => remarks[n]) };
    })
    .sort((a, b) => meshDims(a) - meshDims(b) || a.inputs.length - b.inputs.length || byPlacement(a.key, b.key));
  op.names = names;
  const [apart, byInputs] = [groupsApart(op, cells), groupsByInputs(op, cells)];
  const ruleList = element("div", { className: "rules" }, rules.map((rule) => element("code", {}, rule)));
  const content = element(
    "td",
    { colSpan: 4 },
    element("p", { className: "facts" }, facts.join(" · ")),
    element("div", { className: "links" }, links.map(remark)),
    redCells ? element("p", {}, redCells) : [],
    apart.map(({ fold }) => fold),
    rules.length ? foldedUnless(true, "Correct rules", ruleList) : [],
    byInputs.map(({ fold }) => fold),
    cells.length ? remark(["", "How to read a grid", "legend"]) : [],
  );
  op.groups = [...apart, ...byInputs];
  op.drawer = element("tr", { className: "drawer" }, content);
}
