// Colours nodes by what PyTorch gave them. A hole is a node with nothing where its true owner has
// something.

const PALETTE_SIZE = 10;
const NO_VALUE = -1;
const HOLE = -2;
const [NO_VALUE_KEY, HOLE_KEY] = ["(none)", "(lost)"]; // as the address has them
const naturally = new Intl.Collator("en", { numeric: true }).compare;

const colourOf = (kind) =>
  kind === HOLE
    ? "var(--error)"
    : kind === NO_VALUE
      ? "var(--plain)"
      : `var(--c${kind % PALETTE_SIZE})`;

/** The ways to colour a graph, as [id, name], the most telling first. */
function colourChoices(graph) {
  const values = new Map();
  for (const labels of graph.labelSets) {
    for (const [key, value] of labels) values.set(key, (values.get(key) ?? new Set()).add(value));
  }
  const keys = [...values.keys()].sort(
    (a, b) => (values.get(b).size > 1) - (values.get(a).size > 1)
  );
  const modules = graph.moduleDepths.map(({ depth, count }) => [
    `module:${depth}`,
    plural(count, "module")
  ]);
  const costs = graph.costs.map(({ costs }) => [`cost:${costs.name}`, costs.colouring]);
  return [
    ...keys.map((key) => [`label:${key}`, `label ${key}`]),
    ...modules,
    ["line:", "source line"],
    ...costs
  ];
}

class Colouring {
  /** `kind` has, for each node, the index of one of `values`, or NO_VALUE, or HOLE. */
  constructor(noun, values, kind) {
    Object.assign(this, { noun, values, kind });
  }

  /** `by` is label, module or line, and `detail` the label's key or the depth of the modules. */
  static byMetadata(graph, by, detail) {
    const [has, wants] =
      by === "label" ? [graph.labels, graph.ownerLabels] : [graph.site, graph.home];
    const texts = {
      label: () =>
        graph.labelSets.map((labels) =>
          labels.has(detail) ? `${detail}=${labels.get(detail)}` : ""
        ),
      module: () => graph.sites.map((site) => moduleAt(site.module, Number(detail))),
      line: () => graph.sites.map((site) => site.where)
    }[by]();
    const values = [...new Set(texts)].filter(Boolean).sort(naturally);
    const numbers = new Map(values.map((value, index) => [value, index]));
    const kinds = texts.map((text) => numbers.get(text) ?? NO_VALUE);
    const kind = Int32Array.from(has, (own, node) =>
      kinds[own] === NO_VALUE && wants[node] >= 0 && kinds[wants[node]] >= 0 ? HOLE : kinds[own]
    );
    return new Colouring(by === "label" ? detail : by, values, kind);
  }

  /** For a cell of the map that stands for several nodes. */
  kindOfCell(kinds) {
    return kinds.find((kind) => kind >= 0) ?? Math.min(...kinds);
  }

  describe(kind) {
    return kind === HOLE
      ? `lost its ${this.noun}`
      : kind === NO_VALUE
        ? `no ${this.noun}`
        : this.values[kind];
  }

  keyOf(kind) {
    return kind === HOLE ? HOLE_KEY : kind === NO_VALUE ? NO_VALUE_KEY : this.values[kind];
  }

  kindOfKey(key) {
    return [HOLE, NO_VALUE, ...this.values.keys()].find((kind) => this.keyOf(kind) === key);
  }

  colour(kind) {
    return colourOf(kind);
  }

  swatch(node) {
    return swatch(this.colour(this.kind[node]), this.kind[node] === HOLE);
  }

  /** [kind, count], the values first and the holes last. */
  tally(nodes, weightOf = () => 1) {
    const counts = new Map();
    for (const node of nodes)
      counts.set(this.kind[node], (counts.get(this.kind[node]) ?? 0) + weightOf(node));
    const order = (kind) => (kind < 0 ? this.values.length - kind : kind);
    return [...counts].sort(([a], [b]) => order(a) - order(b));
  }

  /** For the row of a folded module. */
  bar(nodes, weightOf) {
    const parts = this.tally(nodes, weightOf);
    return bar(parts.map(([kind, amount]) => [this.colour(kind), amount, this.describe(kind)]));
  }

  amountOf(nodes) {
    return number(nodes.length);
  }
}
