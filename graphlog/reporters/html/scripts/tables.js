// Tables that can be sorted, and the tree of modules, which the arrow keys walk.

/** A heading that sorts by its column. `sort` gets the direction: -1 puts the largest first. */
function sortingHeading(text, sort, firstDirection = -1) {
  const choose = () => {
    const wasFirst = cell.ariaSort === (firstDirection < 0 ? "descending" : "ascending");
    const direction = wasFirst ? -firstDirection : firstDirection;
    for (const other of cell.parentElement.children) other.ariaSort = null;
    cell.ariaSort = direction < 0 ? "descending" : "ascending";
    sort(direction);
  };
  const cell = html("th", {}, html("button", { type: "button", onclick: choose }, text));
  return cell;
}

const compare = (a, b) => (typeof a === "string" ? naturally(a, b) : a - b);

/** `columns` are [heading, what to sort an item by]. */
function sortedTable(kind, columns, items, row) {
  const wrap = (button) => html("tr", {}, html("td", { colspan: columns.length }, button));
  const body = html("tbody", {}, fewThenAll(items, 15, row, wrap));
  const heading = ([text, key]) => {
    if (!key || !items.length) return html("th", {}, text);
    const sort = (direction) => {
      const sorted = [...items].sort((a, b) => direction * compare(key(a), key(b)));
      fill(body, fewThenAll(sorted, 15, row, wrap));
    };
    return sortingHeading(text, sort, typeof key(items[0]) === "string" ? 1 : -1);
  };
  const head = html("thead", {}, html("tr", {}, columns.map(heading)));
  return html("div", { class: `card cost-table ${kind}` }, html("table", {}, head, body));
}

/** The lines that `graphlog profile` or `graphlog memory` prints. It is one stop for Tab. */
class TreeTable {
  #top = [];
  #shown = [];
  #body = html("tbody");

  /** `linkTo` gives the address of a module's own page, if it has one. */
  constructor({ heading, lines }, linkTo) {
    const parents = [];
    for (const line of lines.map((each) => ({ ...each, children: [], isOpen: each.depth < 2 }))) {
      line.parent = parents[line.depth - 1];
      (line.parent?.children ?? this.#top).push(line);
      parents[line.depth] = line;
    }
    this.total = this.#top.pop();
    this.linkTo = linkTo;
    const headings = heading.map((text, column) =>
      sortingHeading(text, (direction) => this.#sort(column, direction), column ? -1 : 1)
    );
    const table = html(
      "table",
      { role: "treegrid", onkeydown: (event) => this.#keyIsPressed(event) },
      html("thead", {}, html("tr", {}, headings)),
      this.#body
    );
    this.element = html("div", { class: "card cost-table tree" }, table);
    this.#draw(this.#top[0]);
  }

  #sort(column, direction, lines = this.#top) {
    const key = (line) => (column ? line.figures[column - 1] : line.name);
    lines.sort((a, b) => direction * compare(key(a), key(b)));
    for (const line of lines) this.#sort(column, direction, line.children);
    if (lines === this.#top) this.#draw(lines[0]);
  }

  #draw(current = this.total) {
    const visible = (line) => [line, line.isOpen ? line.children.map(visible) : []];
    this.#shown = [...this.#top.map(visible).flat(Infinity), this.total];
    fill(
      this.#body,
      this.#shown.map((line) => this.#row(line, line === current))
    );
  }

  #goTo(line) {
    this.#draw(line);
    this.#body.children[this.#shown.indexOf(line)].focus();
  }

  #row(line, isCurrent) {
    const [title, ...figures] = line.cells;
    const toggle = (event) => {
      if (event.target.closest("a[href]")) return;
      line.isOpen = !line.isOpen;
      this.#goTo(line);
    };
    const state = {
      tabindex: isCurrent ? 0 : -1,
      "aria-level": line.depth + 1,
      "aria-expanded": line.children.length ? line.isOpen : null,
      "data-name": line.name,
      style: { "--depth": line.depth, "--share": `${100 * line.figures.at(-1)}%` }
    };
    return html(
      "tr",
      { ...state, onclick: toggle },
      html(
        "td",
        {},
        html("a", { href: this.linkTo(line.name), tabindex: -1 }, title),
        line.meaning && html("div", { class: "soft" }, prose(line.meaning))
      ),
      figures.map((text) => html("td", { class: "figure" }, text))
    );
  }

  #keyIsPressed(event) {
    const position = [...this.#body.children].indexOf(event.target);
    const line = this.#shown[position];
    if (!line) return;
    const isOpenParent = line.isOpen && line.children.length > 0;
    const setOpen = (isOpen) => Object.assign(line, { isOpen });
    const move = {
      ArrowDown: () => this.#shown[position + 1],
      ArrowUp: () => this.#shown[position - 1],
      Home: () => this.#shown[0],
      End: () => this.total,
      ArrowRight: () => (isOpenParent ? line.children[0] : setOpen(true)),
      ArrowLeft: () => (isOpenParent ? setOpen(false) : line.parent),
      Enter: () => event.target.querySelector("a").click()
    }[event.key];
    if (!move) return;
    event.preventDefault();
    this.#goTo(move() ?? line);
  }
}
