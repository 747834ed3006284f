"use strict";
// Strings of the report are untrusted: here they only ever become text nodes.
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

function setOpen(op, open) {
  if (open === Boolean(op.drawer)) return;
  op.button.setAttribute("aria-expanded", String(open));
  if (open) {
    drawers ??= JSON.parse(byId("drawers").textContent);
    makeDrawer(op, drawers[op.index]);
    op.drawer.hidden = op.row.hidden;
    op.row.after(op.drawer);
    layOutDrawers();
  } else {
    if (selected?.group.op === op) deselect();
    op.drawer.remove();
    op.drawer = null;
  }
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
  layOutDrawers();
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

// With a column for each rank, the last ones may be out of sight. Then each piece is labelled, and they wrap.
function fitPieces(root) {
  const tables = [...root.querySelectorAll("details[open] > .example > .pieces")];
  for (const table of tables) table.classList.remove("wrapped");
  const tooWide = tables.filter((table) => table.offsetWidth > table.parentElement.clientWidth);
  for (const table of tooWide) table.classList.add("wrapped");
}

// The markup is the template's own, with the report's strings escaped in it.
function draw(fold) {
  const waiting = fold.querySelector(':scope > script[type="text/html"]');
  if (waiting) waiting.outerHTML = waiting.textContent;
  fitPieces(fold);
}

for (const op of ops) {
  op.button.addEventListener("click", () => {
    setOpen(op, !op.drawer);
    remember({ op: op.drawer && op.name });
  });
}
for (const control of [search, show]) {
  control.addEventListener("input", () => {
    filter();
    remember({}, { isTyping: control === search });
  });
}
byId("more").addEventListener("click", () => {
  rowLimit = Infinity;
  filter();
});
addEventListener("toggle", ({ target }) => (target.closest(".drawer") ? layOutDrawers() : draw(target)), true);
addEventListener("resize", () => {
  layOutDrawers();
  fitPieces(document);
});
addEventListener("click", ({ target }) => target.matches(".copy") && copy(target));
addEventListener("focusin", ({ target }) => target.matches("#table button:focus-visible") && bringInSight(target));
addEventListener("keydown", (event) => {
  if (event.key === "/" && event.target !== search) {
    event.preventDefault();
    search.focus();
  }
});
