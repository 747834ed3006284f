// The address always says what is on show, so that it can be sent as it is, and each selection is a step for Back.
const LONGEST_NAME = 80;

// What the address leaves out, and Back restores: which ops are open, and which copy of a cell is selected.
function layout() {
  const open = ops.filter((op) => op.drawer).map(({ index }) => index);
  return { open, group: selected?.group.op.groups.indexOf(selected.group) };
}

function record(method, hash, more) {
  history[method]({ ...layout(), ...more }, "", hash);
  // A fold above may have opened since, so `follow` finds a selection better than the old offset would.
  history.scrollRestoration = location.hash ? "manual" : "auto";
}

function step(hash, { isTyping = false } = {}) {
  byId("stale")?.remove();
  const isSameStep = hash === location.hash.slice(1) || (isTyping && history.state?.isTyping);
  record(isSameStep ? "replaceState" : "pushState", `#${hash}`, { isTyping });
}

function remember(selection, options) {
  const state = { search: search.value, show: show.value, ...selection };
  step(String(new URLSearchParams(Object.entries(state).filter(([, value]) => value))), options);
}

function sayStale(what, name, place = document.querySelector("header")) {
  const quoted = element("code", {}, name.length > LONGEST_NAME ? `${name.slice(0, LONGEST_NAME)}…` : name);
  const reason = ". The link may be from another run, such as one before the last push.";
  const properties = { id: "stale", className: "missing", role: "alert", tabIndex: -1 };
  const notice = element("p", properties, `This report has no ${what} `, quoted, reason);
  place.before(notice);
  notice.focus();
}

function showElement(target) {
  const inner = target.querySelector(":scope > details.section") ?? target;
  for (let node = inner; node; node = node.parentElement) if (node.tagName === "DETAILS") node.open = true;
  target.querySelector("summary")?.focus({ preventScroll: true });
  draw(inner); // The page may be too short to scroll there until it is drawn.
  target.scrollIntoView();
}

function showOp(op, key, groupIndex) {
  setOpen(op, true);
  op.row.hidden = op.drawer.hidden = false;
  layOutDrawers();
  op.button.focus({ preventScroll: true });
  op.button.scrollIntoView();
  if (key === null) return;
  const cellIn = (group) => group?.cells.find((cell) => cell.key === key);
  const group = [op.groups[groupIndex], ...op.groups].find(cellIn);
  if (!group) return sayStale("cell", key, op.drawer.querySelector(".facts"));
  select(group, cellIn(group));
  selected.button.focus({ preventScroll: true });
  showSelected();
}

function showState(hash, groupIndex) {
  const state = new URLSearchParams(hash);
  search.value = state.get("search") ?? "";
  show.value = state.get("show") ?? "";
  const isKnownFilter = show.selectedIndex >= 0;
  if (!isKnownFilter) show.value = "";
  filter();
  const op = ops.find(({ name }) => name === state.get("op"));
  if (op) showOp(op, state.get("cell"), groupIndex);
  else if (state.has("finding")) sayStale("finding", state.get("finding"));
  else if (state.has("op")) sayStale("op", state.get("op"));
  else if (!isKnownFilter) sayStale("filter", state.get("show"), document.querySelector(".controls"));
  else if (state.has("search") || state.has("show")) byId("ops").scrollIntoView();
  else if (hash) sayStale("section", hash);
}

function follow() {
  const [hash, saved] = [location.hash.slice(1), history.state];
  byId("stale")?.remove();
  deselect();
  if (saved) for (const op of ops) setOpen(op, saved.open.includes(op.index));
  const target = byId(hash);
  target ? showElement(target) : showState(hash, saved?.group);
  record("replaceState", location.hash);
}

addEventListener("popstate", follow);
addEventListener("click", ({ target }) => {
  const [link, cause] = [target.closest("a"), target.closest(".cause > summary")?.parentElement];
  if (link?.hash === location.hash) follow();
  if (cause && !cause.open) step(cause.id);
});
filter();
if (ops.length && (ops.length === 1 || ops[0].row.querySelector(".tag"))) setOpen(ops[0], true);
fitPieces(document);
follow();
