// The keyboard. The dialog in page.html lists these for the reader.

function selectIfAny(node) {
  if (node >= 0) explorer.jumpTo(node);
}

function step(rows) {
  const list = explorer.active;
  list.moveTo(list.cursor < 0 ? 0 : list.cursor + rows);
}

function cross(side) {
  const list = explorer.lists[side];
  if (list === explorer.active || !list.rows.length) return;
  const across = explorer.across();
  const isOnFold = explorer.active.rows[explorer.active.cursor]?.nodes;
  if (across !== undefined && !isOnFold && list.has(across)) return explorer.select(across);
  list.moveTo(Math.max(explorer.view.foldDepth ? explorer.active.cursor : list.cursor, 0));
}

function stepThroughProblems(direction) {
  const { graph, selected } = explorer;
  const nodes = SIDES.flatMap((side) =>
    explorer.inListOrder(side, (node) => node === selected || isProblem(graph.finding[node]))
  );
  if (direction < 0) nodes.reverse();
  selectIfAny(nodes[nodes.indexOf(selected) + 1] ?? nodes[0]);
}

function cycle(id) {
  const select = byId(id);
  select.selectedIndex = (select.selectedIndex + 1) % select.length;
  select.dispatchEvent(new Event("input"));
}

function backOut() {
  if (explorer.view.isFiltered) explorer.clearFilters();
  else explorer.select(null);
}

function switchPage() {
  if (byId("overview").hidden) location.assign("#");
  else if (explorer.graph) location.assign(link(explorer.place()));
  else if (report.graphs.length) location.assign(link({ graph: mainGraph().slug }));
}

const pageRows = () => Math.floor(explorer.active.scroller.clientHeight / ROW_HEIGHT) - 1;
const EVERYWHERE = { "?": () => byId("keys").showModal(), t: toggleTheme, g: switchPage };
const IN_A_GRAPH = {
  "/": () => (byId("search").focus(), byId("search").select()),
  j: () => step(1),
  ArrowDown: () => step(1),
  PageDown: () => step(pageRows()),
  End: () => explorer.active.moveTo(Infinity),
  k: () => step(-1),
  ArrowUp: () => step(-1),
  PageUp: () => step(-pageRows()),
  Home: () => explorer.active.moveTo(0),
  h: () => cross("forward"),
  ArrowLeft: () => cross("forward"),
  l: () => cross("backward"),
  ArrowRight: () => cross("backward"),
  n: () => stepThroughProblems(1),
  p: () => stepThroughProblems(-1),
  d: () => selectIfAny(explorer.graph.donor[explorer.selected]),
  o: () => selectIfAny(explorer.graph.owners(explorer.selected).nodes[0]),
  c: () => cycle("colour"),
  f: () => cycle("fold"),
  Enter: () => explorer.active.toggle(),
  Escape: backOut,
  s: () => byId("details").focus()
};
const SCROLLING_KEYS = ["ArrowDown", "ArrowUp", "PageDown", "PageUp", "Home", "End"];
const leaveStory = () => explorer.active.scroller.focus();
const IN_THE_STORY = {
  ...Object.fromEntries(
    Object.entries(IN_A_GRAPH).filter(([key]) => !SCROLLING_KEYS.includes(key))
  ),
  s: leaveStory,
  Escape: leaveStory
};

function leaveSearch() {
  selectIfAny(explorer.firstMatch());
  explorer.active.scroller.focus();
}

const IN_THE_SEARCH = {
  Enter: leaveSearch,
  ArrowDown: leaveSearch,
  Escape: () => (explorer.active.scroller.focus(), backOut())
};

function keysFor(target) {
  if (target.id === "search") return IN_THE_SEARCH;
  if (byId("explorer").hidden) return EVERYWHERE;
  return { ...EVERYWHERE, ...(byId("details").contains(target) ? IN_THE_STORY : IN_A_GRAPH) };
}

addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing || byId("keys").open)
    return;
  const isOwnKey = target.matches("select")
    ? key.length > 1
    : key === "Enter" && target.matches("a, button, summary");
  const keys = keysFor(target);
  if (isOwnKey || !keys[key]) return;
  event.preventDefault();
  keys[key]();
});
byId("show-keys").addEventListener("click", EVERYWHERE["?"]);
