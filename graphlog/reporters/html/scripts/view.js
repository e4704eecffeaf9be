// The settings of a graph's page. The controls hold them, and the address has those that differ
// from the defaults.

const SELECTS = ["colour", "fold", "show"];
const CHECKBOXES = ["inputs", "dead", "mirror"];

class View {
  key = ""; // the entry of the legend that the lists are narrowed to
  openFolds = new Set();

  /** Offers the choices that this graph has. The first of each is its default. */
  offer(graph) {
    const folds = graph.moduleDepths.map(({ depth, count }) => [depth, plural(count, "module")]);
    const findings = graph.about.findings
      .map(([group]) => group)
      .sort((a, b) => a - b)
      .map((group) => [group, `${report.findings[group].rule} ${report.findings[group].where}`]);
    fill(byId("colour"), options(colourChoices(graph)));
    fill(byId("fold"), options([[0, "off"], ...folds]));
    fill(
      byId("show"),
      options([["all", "all nodes"], ["problems", "errors and warnings"], ...findings])
    );
  }

  read(place) {
    byId("search").value = place.q ?? "";
    for (const id of SELECTS) {
      byId(id).selectedIndex = Math.max(
        0,
        [...byId(id).options].findIndex(({ value }) => value === place[id])
      );
    }
    for (const id of CHECKBOXES)
      byId(id).checked = id in place ? place[id] === "1" : byId(id).defaultChecked;
    this.key = place.key ?? "";
    this.openFolds = new Set(
      place.open?.split(",").map((module) => (module === "-" ? "" : module))
    );
  }

  /** As part of a place. `-` stands for the fold of the nodes that have no module. */
  settings() {
    const settings = { q: byId("search").value, key: this.key };
    for (const id of SELECTS) if (byId(id).selectedIndex > 0) settings[id] = byId(id).value;
    for (const id of CHECKBOXES)
      if (byId(id).checked !== byId(id).defaultChecked) settings[id] = Number(byId(id).checked);
    if (this.foldDepth)
      settings.open = [...this.openFolds].map((module) => module || "-").join(",");
    return settings;
  }

  get foldDepth() {
    return Number(byId("fold").value);
  }

  get query() {
    return byId("search").value.trim();
  }

  /** FX prints a node's name after a percent sign. */
  get nodeName() {
    return this.query.replace(/^%/, "");
  }

  get isFiltered() {
    return Boolean(this.query || this.key || byId("show").value !== "all");
  }

  clearFilters() {
    byId("search").value = this.key = "";
    byId("show").value = "all";
  }

  /** Whether a node is on the map. Inputs and dead nodes are there only on request. */
  mapTest(graph) {
    const [inputs, dead] = [byId("inputs").checked, byId("dead").checked];
    return (node) => (inputs || !graph.is(node, "edge")) && (dead || !graph.is(node, "dead"));
  }

  /**
   * Whether a node passes the filters. One that is asked for by its name or its finding need not be
   * on the map.
   */
  filterTest(graph, colouring) {
    const [show, isMapped, isFound] = [
      byId("show").value,
      this.mapTest(graph),
      searchTest(graph, this.query)
    ];
    const named = new Set(graph.named(this.nodeName));
    const isShown =
      {
        all: (node) => isMapped(node) || named.has(node),
        problems: (node) => isProblem(graph.finding[node])
      }[show] ?? ((node) => graph.finding[node] === Number(show));
    const kind = this.key && colouring.kindOfKey(this.key);
    return (node) =>
      isShown(node) &&
      (!this.key || colouring.kind[node] === kind) &&
      (named.has(node) || isFound(node));
  }
}
