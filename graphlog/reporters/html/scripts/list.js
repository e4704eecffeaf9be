// One side's nodes as a list. Only the rows in view exist, so its length costs nothing.

const ROW_HEIGHT = 24;
const OVERSCAN = 6;

class SideList {
  rows = []; // a node's number, a fold's heading, or a blank
  cursor = -1;
  #positions = []; // the row that shows a node, or the closed fold that holds it
  #followedTo = null; // where the other list last scrolled this one to

  constructor(side, explorer) {
    this.side = side;
    this.explorer = explorer;
    this.section = byId(side);
    this.scroller = this.section.querySelector(".list");
    this.holder = this.section.querySelector(".rows");
    this.scroller.addEventListener("scroll", () => explorer.scrolled(this));
    this.scroller.addEventListener("focus", () => (explorer.active = this));
    new ResizeObserver(() => explorer.drawLists()).observe(this.scroller);
    this.holder.addEventListener("click", (event) => {
      const row = event.target.closest(".row");
      if (!row) return;
      const position = Number(row.dataset.position);
      if (explorer.selected !== null && this.rows[position] !== explorer.selected)
        history.pushState(null, "");
      this.moveTo(position);
      this.toggle();
    });
  }

  setRows(rows) {
    this.rows = rows;
    this.#positions = new Int32Array(this.explorer.graph.size).fill(-1);
    rows.forEach((row, position) => {
      for (const node of row.nodes ?? [row]) this.#positions[node] = position;
    });
    this.holder.style.height = `${rows.length * ROW_HEIGHT}px`;
  }

  clear() {
    this.setRows([]);
    this.scroller.scrollTop = 0;
  }

  setCount(matches, total) {
    const text =
      matches === total ? plural(total, "node") : `${number(matches)} of ${plural(total, "node")}`;
    this.section.querySelector(".count").textContent = text;
  }

  has(node) {
    return this.#positions[node] >= 0;
  }

  /** The row's middle, measured from the top of what is in view. */
  offsetOf(node) {
    return (this.#positions[node] + 0.5) * ROW_HEIGHT - this.scroller.scrollTop;
  }

  inView(node) {
    return (
      this.has(node) && this.offsetOf(node) > 0 && this.offsetOf(node) < this.scroller.clientHeight
    );
  }

  nodesInView() {
    const first = Math.floor(this.scroller.scrollTop / ROW_HEIGHT);
    const rows = this.rows.slice(
      first,
      first + Math.ceil(this.scroller.clientHeight / ROW_HEIGHT) + 1
    );
    return rows.filter((row) => !row.nodes && this.inView(row));
  }

  /** Brings the node's row into view or, if one is given, to `offset`. */
  reveal(node, offset) {
    if (!this.has(node)) return;
    offset ??= this.inView(node) ? this.offsetOf(node) : this.scroller.clientHeight / 2;
    this.scroller.scrollTop += this.offsetOf(node) - offset;
    this.cursor = this.#positions[node];
  }

  /**
   * Scrolls the other list to the same place. Its own scroll event must not then drag this one
   * back.
   */
  lead(other) {
    const { scrollTop } = this.scroller;
    if (scrollTop === this.#followedTo) return;
    this.#followedTo = null;
    other.scroller.scrollTop = scrollTop;
    other.#followedTo = other.scroller.scrollTop;
  }

  /** A blank row is passed over, in the direction of the move. */
  moveTo(position) {
    if (!this.rows.length) return;
    const wanted = Math.max(0, Math.min(position, this.rows.length - 1));
    const next =
      wanted > this.cursor
        ? this.rows.findIndex((row, index) => index >= wanted && row !== BLANK)
        : -1;
    this.cursor =
      next >= 0 ? next : this.rows.findLastIndex((row, index) => index <= wanted && row !== BLANK);
    const [top, { scroller }] = [this.cursor * ROW_HEIGHT, this];
    scroller.scrollTop = Math.min(
      top,
      Math.max(scroller.scrollTop, top + ROW_HEIGHT - scroller.clientHeight)
    );
    this.explorer.active = this;
    if (this.rows[this.cursor].nodes) this.explorer.leaveNode();
    else this.explorer.select(this.rows[this.cursor]);
  }

  toggle() {
    const row = this.rows[this.cursor];
    if (row?.nodes) this.explorer.toggleFold(row.module);
  }

  draw() {
    const first = Math.max(0, Math.floor(this.scroller.scrollTop / ROW_HEIGHT) - OVERSCAN);
    const rows = this.rows.slice(
      first,
      first + Math.ceil(this.scroller.clientHeight / ROW_HEIGHT) + 2 * OVERSCAN
    );
    const elements = rows.map((row, index) => {
      if (row === BLANK) return null;
      const element = row.nodes ? this.#foldRow(row, first + index) : this.#nodeRow(row);
      element.id = `${this.side}-${first + index}`;
      element.dataset.position = first + index;
      element.style.top = `${(first + index) * ROW_HEIGHT}px`;
      return element;
    });
    fill(
      this.holder,
      this.rows.length
        ? elements
        : html("p", { class: "empty" }, "No node here fits the search and filters.")
    );
    this.scroller.setAttribute("aria-activedescendant", `${this.side}-${this.cursor}`);
  }

  #nodeRow(node) {
    const { graph, colouring, ties, selected, view } = this.explorer;
    const tied = ties.get(node) ?? [];
    const { module } = graph.sites[graph.site[node]];
    const gone = ["dead", "erased"].find((flag) => graph.is(node, flag));
    const classes = [
      "row",
      view.foldDepth > 0 && "inside",
      gone && "is-gone",
      tied[0] && `lit ${TIE_TONES[tied[0]]}`
    ];
    const remark = isProblem(graph.finding[node])
      ? badge(graph.severity(node), report.findings[graph.finding[node]].rule)
      : html(
          "span",
          { class: "where" },
          graph.is(node, "accumulation") ? "accumulation" : tail(module, 26)
        );
    const target = graph.targets[graph.target[node]];
    const rule = report.findings[graph.finding[node]]?.rule;
    const title = present([`${graph.title(node)} = ${target}`, module, gone, rule]).join("\n");
    const attributes = {
      title,
      role: "option",
      "aria-selected": node === selected,
      "data-node": graph.title(node)
    };
    return html(
      "div",
      { class: present(classes).join(" "), ...attributes },
      colouring.swatch(node),
      html("span", { class: "name" }, graph.title(node)),
      html("span", { class: "target" }, target.replace(/\.default$/, "")),
      tied.map((kind) => badge(TIE_TONES[kind], kind)),
      remark,
      colouring.figure?.(node) && html("span", { class: "figure" }, colouring.figure(node))
    );
  }

  #foldRow(fold, position) {
    const { graph, colouring, active, view } = this.explorer;
    const flagged = (severity) => {
      const count = fold.nodes.filter((node) => graph.severity(node) === severity).length;
      return count > 0 && badge(severity, plural(count, severity));
    };
    const state = {
      "aria-expanded": view.openFolds.has(fold.module),
      "aria-selected": active === this && position === this.cursor
    };
    return html(
      "div",
      { class: "row fold", role: "option", title: fold.module, ...state },
      html("span", { class: "name" }, html("bdi", {}, fold.module || "no module")),
      ["error", "warning"].map(flagged),
      colouring.bar(fold.nodes),
      html("span", { class: "where" }, colouring.amountOf(fold.nodes))
    );
  }
}
