// A graph's page: holds the selection and the filters, and keeps the map, the lists and the panel in step.

class Explorer {
  graph = null;
  selected = null;
  ties = new Map();
  #kind = null; // the colour picked in the legend
  #wanted = null;
  #mapped = {};

  constructor() {
    const each = (make) => Object.fromEntries(SIDES.map((side) => [side, make(side)]));
    this.lists = each((side) => new SideList(side, this));
    this.strips = each((side) => new Strip(byId(`${side}-strip`), side, (node) => this.select(node)));
    this.active = this.lists.forward;
    for (const id of ["search", "show", "fold", "edges", "dead", "mirror"]) byId(id).addEventListener("input", () => this.refilter());
    byId("colour").addEventListener("input", () => {
      this.#recolour();
      this.refilter();
    });
  }

  /** Goes to a linked place. Returns false if it names a node that the graph lacks. */
  open(graph, place) {
    if (graph !== this.graph) this.#change(graph);
    if ("q" in place || "finding" in place) {
      this.clearFilters();
      byId("search").value = place.q ?? "";
    }
    const named = "node" in place ? graph.find(place.node, place.subgraph) : undefined;
    const flagged = "finding" in place ? graph.where((node) => graph.finding[node] === Number(place.finding))[0] : undefined;
    this.#filter();
    this.select(named ?? flagged ?? null, false);
    return !("node" in place) || named !== undefined;
  }

  #change(graph) {
    this.graph = graph;
    const oneSided = !graph.about.backward;
    byId("explorer").classList.toggle("one-sided", oneSided);
    byId("forward").querySelector(".name").textContent = oneSided ? "Nodes" : "Forward";
    byId("map").querySelector(".direction").textContent = oneSided ? "nodes →" : "forward →";
    this.active = this.lists.forward;
    fill(byId("colour"), options(colourChoices(graph)));
    fill(byId("fold"), options([[0, "off"], ...graph.moduleDepths.map(({ depth, count }) => [depth, plural(count, "module")])]));
    const findings = graph.about.findings.map(([group]) => group).sort((a, b) => a - b)
      .map((group) => [group, `${report.findings[group].rule} ${report.findings[group].where}`]);
    fill(byId("show"), options([["all", "all nodes"], ["problems", "errors and warnings"], ...findings]));
    this.#recolour();
    this.clearFilters();
    for (const side of SIDES) this.lists[side].reset();
  }

  #recolour() {
    this.colouring = new Colouring(this.graph, byId("colour").value);
    this.#kind = null;
  }

  get isFiltered() {
    return Boolean(byId("search").value.trim()) || byId("show").value !== "all" || this.#kind !== null;
  }

  clearFilters() {
    byId("search").value = "";
    byId("show").value = "all";
    this.#kind = null;
  }

  #filter() {
    const { graph, colouring } = this;
    const [show, edges, dead] = [byId("show").value, byId("edges").checked, byId("dead").checked];
    const found = searchTest(graph, byId("search").value);
    const fits = (node) =>
      (show === "all" || (show === "problems" ? isProblem(graph.finding[node]) : graph.finding[node] === Number(show))) &&
      (this.#kind === null || colouring.kind[node] === this.#kind) && found(node);
    const isMapped = (node) => (edges || !graph.is(node, "edge")) && (dead || !graph.is(node, "dead"));
    const isSought = (node) => graph.name[node] === byId("search").value.trim();
    this.#wanted = new Uint8Array(graph.size);
    for (const node of graph.where((node) => fits(node) && (isMapped(node) || isSought(node)))) this.#wanted[node] = 1;
    for (const side of SIDES) this.#mapped[side] = graph.where((node) => graph.sideOf(node) === side && isMapped(node));
    const pick = (kind) => {
      this.#kind = kind === this.#kind ? null : kind;
      this.refilter();
    };
    fill(byId("legend"), legend(graph, colouring, SIDES.flatMap((side) => this.#mapped[side]), pick, this.#kind));
  }

  /** The selection and its ties are listed whatever the filters say. */
  #list() {
    const { graph } = this;
    this.ties = this.selected === null ? new Map() : graph.ties(this.selected);
    const isListed = (node) => this.#wanted[node] || node === this.selected || this.ties.has(node);
    for (const side of SIDES) {
      const total = side === "backward" ? graph.about.backward : graph.size - graph.about.backward;
      const nodes = this.inListOrder(side, isListed);
      this.lists[side].setNodes(nodes, total, Number(byId("fold").value));
    }
  }

  inListOrder(side, test) {
    const nodes = this.graph.where((node) => this.graph.sideOf(node) === side && test(node));
    return side === "backward" && byId("mirror").checked ? nodes.reverse() : nodes;
  }

  /** A change of filters keeps the selection only if it still fits. */
  refilter() {
    this.#filter();
    if (this.selected !== null && !this.#wanted[this.selected]) this.selected = null;
    for (const side of SIDES) this.lists[side].scroller.scrollTop = 0;
    this.select(this.selected);
  }

  firstMatch() {
    const matches = SIDES.flatMap((side) => this.inListOrder(side, (node) => this.#wanted[node]));
    return matches.find((node) => this.graph.name[node] === byId("search").value.trim()) ?? matches[0];
  }

  select(node, updateAddress = true) {
    const { graph } = this;
    this.selected = node;
    this.#list();
    if (node !== null) {
      this.active = this.lists[graph.sideOf(node)];
      this.active.reveal(node);
      this.#alignOtherSide();
    }
    if (updateAddress) history.replaceState(null, "", node === null ? link({ graph: graph.about.slug }) : graph.link(node));
    const marks = new Map([...this.ties].map(([tied, [kind]]) => [tied, `var(--${TIE_TONES[kind]})`]));
    if (node !== null) marks.set(node, "var(--text)");
    for (const side of SIDES) {
      const wanted = this.isFiltered && this.#wanted;
      this.strips[side].show({ graph, colouring: this.colouring, nodes: this.#mapped[side], wanted, marks });
    }
    this.drawLists();
    this.#drawDetails(graph, node).catch(fail);
  }

  /** Brings the selection's ties beside it: centred on it if they all fit, and otherwise the first. */
  #alignOtherSide() {
    const first = this.across();
    if (first === undefined) return;
    const list = this.lists[this.graph.sideOf(first)];
    const level = this.active.offsetOf(this.selected);
    list.reveal(first, level);
    const offsets = [...this.ties.keys()].filter((node) => list.has(node)).map((node) => list.offsetOf(node)).sort((a, b) => a - b);
    const [half, height] = [(offsets.at(-1) - offsets[0] + ROW_HEIGHT) / 2, list.scroller.clientHeight];
    if (2 * half > height) return;
    list.scroller.scrollTop += (offsets[0] + offsets.at(-1)) / 2 - Math.min(Math.max(level, half), height - half);
  }

  /** The first node on the other side that the selection is tied to. */
  across() {
    return [...this.ties.keys()].find((node) => this.graph.sideOf(node) !== this.graph.sideOf(this.selected));
  }

  drawLists() {
    if (!this.graph || byId("explorer").hidden) return;
    for (const side of SIDES) this.lists[side].draw();
    drawLinks(this);
  }

  async #drawDetails(graph, node) {
    const story = node === null ? null : await graph.story(node);
    if (graph === this.graph && node === this.selected) fill(byId("details"), story ? nodeDetails(this, node, story) : graphDetails(graph));
  }
}

const explorer = new Explorer();
