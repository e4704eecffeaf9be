// A graph's page: holds the selection, and keeps the map, the lists, the panel and the address in
// step.

class Explorer {
  graph = null;
  selected = null;
  ties = new Map();
  view = new View();
  #wanted = null; // by node, whether it passes the filters
  #mapped = {}; // by side, the nodes on the map
  #folds = null;
  #explained = null; // the graph and node that the panel is about

  constructor() {
    this.lists = bySide((side) => new SideList(side, this));
    this.strips = bySide(
      (side) => new Strip(byId(`${side}-strip`), side, (node) => this.jumpTo(node))
    );
    this.active = this.lists.forward;
    byId("colour").addEventListener("input", () => (this.view.key = ""));
    for (const id of ["search", ...SELECTS, ...CHECKBOXES])
      byId(id).addEventListener("input", () => this.refilter());
    byId("clear").addEventListener("click", () => this.clearFilters());
  }

  /** Goes to a linked place. With `first`, the first node that passes its filters is selected. */
  open(graph, place) {
    if (graph !== this.graph) this.#change(graph);
    const positions = SIDES.map((side) => [side, rememberedScroll(side)]);
    this.view.read(place);
    this.#filter();
    const named = "node" in place ? graph.find(place.node, place.subgraph) : undefined;
    this.select(named ?? ("first" in place ? this.firstMatch() : null) ?? null);
    for (const [side, top] of positions) if (top >= 0) this.lists[side].scroller.scrollTop = top;
    if ("node" in place && named === undefined)
      showBanner(`This report has no node ${place.node} in ${place.graph}.`);
  }

  #change(graph) {
    this.graph = graph;
    const oneSided = !graph.about.backward;
    byId("explorer").classList.toggle("one-sided", oneSided);
    byId("forward").querySelector(".name").textContent = oneSided ? "Nodes" : "Forward";
    byId("map").querySelector(".direction").textContent = oneSided ? "nodes →" : "forward →";
    this.active = this.lists.forward;
    this.view.offer(graph);
    for (const side of SIDES) this.lists[side].clear();
  }

  get #sidesShown() {
    return this.graph.about.backward ? SIDES : ["forward"];
  }

  /** What the address says of this page, with the selection or another node. */
  place(node = this.selected) {
    return {
      ...(node === null ? { graph: this.graph.about.slug } : this.graph.place(node)),
      ...this.view.settings()
    };
  }

  linkTo(node) {
    return link(this.place(node));
  }

  /** Within this graph the link keeps every setting, and into another only the colouring. */
  linkToName(name, graphId) {
    const settings = this.view.settings();
    return nodeLink(
      name,
      graphId,
      this.graph.about,
      this.graph.about.ids.includes(graphId) ? settings : { colour: settings.colour }
    );
  }

  clearFilters() {
    this.view.clearFilters();
    this.refilter();
  }

  #filter() {
    const { graph, view } = this;
    this.colouring = colouringOf(graph, byId("colour").value);
    const [isMapped, passes] = [view.mapTest(graph), view.filterTest(graph, this.colouring)];
    this.#wanted = Uint8Array.from(graph.name, (_, node) => passes(node));
    for (const side of SIDES) {
      const nodes = graph.where(
        (node) => graph.sideOf(node) === side && (isMapped(node) || this.#wanted[node])
      );
      this.#mapped[side] = nodes;
      this.lists[side].setCount(nodes.filter((node) => this.#wanted[node]).length, nodes.length);
    }
    byId("clear").hidden = !view.isFiltered;
    fill(
      byId("legend"),
      legend(
        graph,
        this.colouring,
        SIDES.flatMap((side) => this.#mapped[side]),
        (key) => this.#pick(key),
        view.key
      )
    );
  }

  #pick(key) {
    this.view.key = key === this.view.key ? "" : key;
    this.refilter();
    [...byId("legend").children].find((entry) => entry.dataset.key === key)?.focus();
  }

  /** The selection is listed whatever the filters say, and so are its ties on the other side. */
  #list() {
    const { graph, selected, view } = this;
    const isAboutMemory = byId("colour").value === "cost:memory";
    this.ties = selected === null ? new Map() : graph.ties(selected, isAboutMemory);
    const isAcross = (node) => this.ties.has(node) && graph.sideOf(node) !== graph.sideOf(selected);
    const nodes = bySide((side) =>
      this.inListOrder(side, (node) => this.#wanted[node] || node === selected || isAcross(node))
    );
    this.#folds = view.foldDepth ? foldsOf(graph, nodes, view.foldDepth) : null;
    for (const side of this.#sidesShown) {
      this.lists[side].setRows(
        this.#folds ? foldedRows(this.#folds, side, view.openFolds) : nodes[side]
      );
      this.lists[side].cursor = -1;
    }
  }

  inListOrder(side, test) {
    const nodes = this.graph.where((node) => this.graph.sideOf(node) === side && test(node));
    return side === "backward" && byId("mirror").checked ? nodes.reverse() : nodes;
  }

  toggleFold(module) {
    const { openFolds } = this.view;
    if (!openFolds.delete(module)) openFolds.add(module);
    for (const side of this.#sidesShown)
      this.lists[side].setRows(foldedRows(this.#folds, side, openFolds));
    this.#update();
  }

  /** A change of filters keeps the selection only if it still fits. */
  refilter() {
    this.#filter();
    for (const side of SIDES) this.lists[side].scroller.scrollTop = 0;
    this.select(this.selected !== null && this.#wanted[this.selected] ? this.selected : null);
  }

  firstMatch() {
    const named = this.graph.named(this.view.nodeName).find((node) => this.#wanted[node]);
    return (
      named ?? SIDES.flatMap((side) => this.inListOrder(side, (node) => this.#wanted[node]))[0]
    );
  }

  /** Selects a node in such a way that Back returns to the one before. */
  jumpTo(node) {
    if (this.selected !== null && node !== this.selected) history.pushState(null, "");
    this.select(node);
  }

  /** For a cursor that has moved on to a fold, which has no card. */
  leaveNode() {
    this.selected = null;
    this.ties = new Map();
    this.#update();
  }

  select(node) {
    const { graph, view } = this;
    this.selected = node;
    if (node !== null && view.foldDepth)
      view.openFolds.add(moduleAt(graph.sites[graph.home[node]].module, view.foldDepth));
    this.#list();
    if (node !== null) {
      this.active = this.lists[graph.sideOf(node)];
      this.active.reveal(node);
      if (this.#folds) this.scrolled(this.active);
      else this.#alignOtherSide();
    }
    const marks = new Map(
      [...this.ties].map(([tied, [kind]]) => [tied, `var(--${TIE_TONES[kind]})`])
    );
    if (node !== null) marks.set(node, "var(--text)");
    const wanted = view.isFiltered && this.#wanted;
    for (const side of SIDES)
      this.strips[side].show({
        graph,
        colouring: this.colouring,
        nodes: this.#mapped[side],
        wanted,
        marks
      });
    this.#update();
  }

  #update() {
    setAddress(this.place());
    showBanner("");
    this.drawLists();
    this.#drawDetails(this.graph, this.selected).catch(fail);
  }

  /**
   * Brings the selection's ties beside it: centred on it if they all fit, and otherwise the first.
   */
  #alignOtherSide() {
    const first = this.across();
    if (first === undefined) return;
    const list = this.lists[this.graph.sideOf(first)];
    const level = this.active.offsetOf(this.selected);
    list.reveal(first, level);
    const offsets = [...this.ties.keys()]
      .filter((node) => list.has(node))
      .map((node) => list.offsetOf(node))
      .sort((a, b) => a - b);
    const [half, height] = [
      (offsets.at(-1) - offsets[0] + ROW_HEIGHT) / 2,
      list.scroller.clientHeight
    ];
    if (2 * half > height) return;
    list.scroller.scrollTop +=
      (offsets[0] + offsets.at(-1)) / 2 - Math.min(Math.max(level, half), height - half);
  }

  /** The first node on the other side that the selection is tied to. */
  across() {
    return [...this.ties.keys()].find(
      (node) => this.graph.sideOf(node) !== this.graph.sideOf(this.selected)
    );
  }

  /** Folded, the two lists have the same modules in the same rows, and scroll as one. */
  scrolled(list) {
    const other = this.lists[SIDES.find((side) => side !== list.side)];
    if (this.#folds && list.scroller.clientHeight) list.lead(other);
    rememberScroll(list.side, list.scroller);
    this.drawLists();
  }

  drawLists() {
    if (!this.graph || byId("explorer").hidden) return;
    for (const side of SIDES) this.lists[side].draw();
    drawLinks(this);
  }

  async #drawDetails(graph, node) {
    const panel = byId("details");
    const hadFocus = panel.contains(document.activeElement);
    // The card of another node must not stay while this one's is unpacked.
    if (this.#explained?.graph !== graph || this.#explained.node !== node) fill(panel);
    const story = node === null ? null : await graph.story(node);
    if (graph !== this.graph || node !== this.selected) return;
    fill(panel, story ? nodeDetails(this, node, story) : graphDetails(graph));
    if (this.#explained?.graph !== graph || this.#explained.node !== node) panel.scrollTop = 0;
    this.#explained = { graph, node };
    if (hadFocus) panel.focus({ preventScroll: true });
  }
}

const explorer = new Explorer();
