// One side's nodes as a list. Only the rows in view exist, so its length costs nothing.

const ROW_HEIGHT = 24;
const OVERSCAN = 6;

class SideList {
  rows = []; // a node's number, or a fold
  cursor = -1;
  #nodes = [];
  #folds = null;
  #open = new Set();
  #positions = new Map(); // the row that shows a node, or the closed fold that holds it

  /** `view` is the explorer: it has graph, colouring, selected and ties. */
  constructor(side, view) {
    this.side = side;
    this.view = view;
    this.section = byId(side);
    this.scroller = this.section.querySelector(".list");
    this.holder = this.section.querySelector(".rows");
    this.scroller.addEventListener("scroll", () => view.drawLists());
    new ResizeObserver(() => view.drawLists()).observe(this.scroller);
    this.holder.addEventListener("click", (event) => {
      const row = event.target.closest(".row");
      if (!row) return;
      this.moveTo(Number(row.dataset.position));
      this.toggle();
    });
  }

  setNodes(nodes, total, depth) {
    this.#nodes = nodes;
    this.#folds = depth ? foldsOf(this.view.graph, nodes, depth) : null;
    const count = nodes.length === total ? plural(total, "node") : `${number(nodes.length)} of ${plural(total, "node")}`;
    this.section.querySelector(".count").textContent = count;
    this.cursor = -1;
    this.#layOut();
  }

  reset() {
    this.#open.clear();
    this.scroller.scrollTop = 0;
  }

  #layOut() {
    this.rows = this.#folds?.flatMap((fold) => (this.#open.has(fold.module) ? [fold, ...fold.nodes] : [fold])) ?? this.#nodes;
    this.#positions = new Int32Array(this.view.graph.size).fill(-1);
    this.rows.forEach((row, position) => {
      for (const node of row.nodes ?? [row]) this.#positions[node] = position;
    });
    this.holder.style.height = `${this.rows.length * ROW_HEIGHT}px`;
  }

  has(node) {
    return this.#positions[node] >= 0;
  }

  /** The row's middle, measured from the top of what is in view. */
  offsetOf(node) {
    return (this.#positions[node] + 0.5) * ROW_HEIGHT - this.scroller.scrollTop;
  }

  inView(node) {
    return this.has(node) && this.offsetOf(node) > 0 && this.offsetOf(node) < this.scroller.clientHeight;
  }

  nodesInView() {
    const first = Math.floor(this.scroller.scrollTop / ROW_HEIGHT);
    const rows = this.rows.slice(first, first + Math.ceil(this.scroller.clientHeight / ROW_HEIGHT) + 1);
    return rows.filter((row) => !row.nodes && this.inView(row));
  }

  /** Opens the node's fold, and brings its row into view or, if one is given, to `offset`. */
  reveal(node, offset) {
    if (!this.has(node)) return;
    const fold = this.rows[this.#positions[node]];
    if (fold.nodes) {
      this.#open.add(fold.module);
      this.#layOut();
    }
    offset ??= this.inView(node) ? this.offsetOf(node) : this.scroller.clientHeight / 2;
    this.scroller.scrollTop += this.offsetOf(node) - offset;
    this.cursor = this.#positions[node];
  }

  moveTo(position) {
    if (!this.rows.length) return;
    this.cursor = Math.max(0, Math.min(position, this.rows.length - 1));
    const [top, { scroller }] = [this.cursor * ROW_HEIGHT, this];
    scroller.scrollTop = Math.min(top, Math.max(scroller.scrollTop, top + ROW_HEIGHT - scroller.clientHeight));
    this.view.active = this;
    if (this.rows[this.cursor].nodes) this.view.drawLists();
    else this.view.select(this.rows[this.cursor]);
  }

  toggle() {
    const fold = this.rows[this.cursor];
    if (!fold?.nodes) return;
    if (!this.#open.delete(fold.module)) this.#open.add(fold.module);
    this.#layOut();
    this.view.drawLists();
  }

  draw() {
    const first = Math.max(0, Math.floor(this.scroller.scrollTop / ROW_HEIGHT) - OVERSCAN);
    const rows = this.rows.slice(first, first + Math.ceil(this.scroller.clientHeight / ROW_HEIGHT) + 2 * OVERSCAN);
    const elements = rows.map((row, index) => {
      const element = row.nodes ? this.#foldRow(row, first + index) : this.#nodeRow(row);
      element.id = `${this.side}-${first + index}`;
      element.dataset.position = first + index;
      element.style.top = `${(first + index) * ROW_HEIGHT}px`;
      return element;
    });
    fill(this.holder, this.rows.length ? elements : html("p", { class: "empty" }, "No node here fits the search and filters."));
    this.scroller.setAttribute("aria-activedescendant", `${this.side}-${this.cursor}`);
  }

  #nodeRow(node) {
    const { graph, colouring, ties, selected } = this.view;
    const tied = ties.get(node) ?? [];
    const { module } = graph.sites[graph.site[node]];
    const gone = ["dead", "erased"].find((flag) => graph.is(node, flag));
    const classes = ["row", this.#folds && "inside", gone && "is-gone", tied[0] && `lit ${TIE_TONES[tied[0]]}`];
    const remark = isProblem(graph.finding[node])
      ? badge(graph.severity(node), report.findings[graph.finding[node]].rule)
      : html("span", { class: "where", title: module }, graph.is(node, "accumulation") ? "accumulation" : tail(module, 26));
    const attributes = { role: "option", "aria-selected": node === selected, "data-node": graph.title(node) };
    return html("div", { class: present(classes).join(" "), ...attributes },
      colouring.swatch(node),
      html("span", { class: "name", title: gone ? `${graph.title(node)} (${gone})` : graph.title(node) }, graph.title(node)),
      html("span", { class: "target" }, graph.targets[graph.target[node]].replace(/\.default$/, "")),
      tied.map((kind) => badge(TIE_TONES[kind], kind)),
      remark);
  }

  #foldRow(fold, position) {
    const { graph, colouring, active } = this.view;
    const flagged = (severity) => {
      const count = fold.nodes.filter((node) => graph.severity(node) === severity).length;
      return count > 0 && badge(severity, plural(count, severity));
    };
    const state = { "aria-expanded": this.#open.has(fold.module), "aria-selected": active === this && position === this.cursor };
    return html("div", { class: "row fold", role: "option", ...state },
      html("span", { class: "name", title: fold.module }, tail(fold.module, 40) || "no module"),
      ["error", "warning"].map(flagged),
      bar(colouring.tally(fold.nodes).map(([kind, count]) => [colourOf(kind), count, colouring.describe(kind)])),
      html("span", { class: "where" }, number(fold.nodes.length)));
  }
}
