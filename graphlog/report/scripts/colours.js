// Colours nodes by what PyTorch gave them. A hole is a node with nothing where its true owner has something.

const PALETTE_SIZE = 10;
const NO_VALUE = -1;
const HOLE = -2;
const naturally = new Intl.Collator("en", { numeric: true }).compare;

const colourOf = (kind) =>
  kind === HOLE ? "var(--error)" : kind === NO_VALUE ? "var(--plain)" : `var(--c${kind % PALETTE_SIZE})`;

/** The ways to colour a graph, as [id, name], the most telling first. */
function colourChoices(graph) {
  const values = new Map();
  for (const labels of graph.labelSets) {
    for (const [key, value] of labels) values.set(key, (values.get(key) ?? new Set()).add(value));
  }
  const keys = [...values.keys()].sort((a, b) => (values.get(b).size > 1) - (values.get(a).size > 1));
  const modules = graph.moduleDepths.map(({ depth, count }) => [`module:${depth}`, plural(count, "module")]);
  return [...keys.map((key) => [`label:${key}`, `label ${key}`]), ...modules, ["line:", "source line"]];
}

class Colouring {
  constructor(graph, id) {
    const [by, detail] = [id.slice(0, id.indexOf(":")), id.slice(id.indexOf(":") + 1)];
    const [has, wants] = by === "label" ? [graph.labels, graph.ownerLabels] : [graph.site, graph.ownerSite];
    const texts = {
      label: () => graph.labelSets.map((labels) => (labels.has(detail) ? `${detail}=${labels.get(detail)}` : "")),
      module: () => graph.sites.map((site) => moduleAt(site.module, Number(detail))),
      line: () => graph.sites.map((site) => site.where),
    }[by]();
    this.values = [...new Set(texts)].filter(Boolean).sort(naturally);
    this.noun = by === "label" ? detail : by;
    const numbers = new Map(this.values.map((value, index) => [value, index]));
    const kinds = texts.map((text) => numbers.get(text) ?? NO_VALUE);
    this.kind = Int32Array.from(has, (own, node) =>
      kinds[own] === NO_VALUE && wants[node] >= 0 && kinds[wants[node]] >= 0 ? HOLE : kinds[own]);
  }

  describe(kind) {
    return kind === HOLE ? `lost its ${this.noun}` : kind === NO_VALUE ? `no ${this.noun}` : this.values[kind];
  }

  swatch(node) {
    return swatch(colourOf(this.kind[node]), this.kind[node] === HOLE);
  }

  /** [kind, count], the values first and the holes last. */
  tally(nodes) {
    const counts = new Map();
    for (const node of nodes) counts.set(this.kind[node], (counts.get(this.kind[node]) ?? 0) + 1);
    const order = (kind) => (kind < 0 ? this.values.length - kind : kind);
    return [...counts].sort(([a], [b]) => order(a) - order(b));
  }
}

const LEGEND_VALUES = 12;

/** With `pick`, the keys are buttons, and `picked` is the one that is pressed. */
function legend(graph, colouring, nodes, pick, picked) {
  const tally = colouring.tally(nodes);
  const values = tally.filter(([kind]) => kind >= 0);
  const key = ([kind, count]) => {
    const pressable = pick && { type: "button", "aria-pressed": kind === picked, onclick: () => pick(kind) };
    return html(pick ? "button" : "span", { class: "key", title: colouring.describe(kind), ...pressable },
      swatch(colourOf(kind), kind === HOLE),
      html("span", { class: "what" }, tail(colouring.describe(kind), 32)),
      html("span", { class: "soft" }, number(count)));
  };
  const tick = (severity) =>
    nodes.some((node) => graph.severity(node) === severity) &&
    html("span", { class: `key ${severity}` }, html("span", { class: "tick" }), severity);
  return [
    values.slice(0, LEGEND_VALUES).map(key),
    values.length > LEGEND_VALUES && html("span", { class: "key soft" }, `and ${number(values.length - LEGEND_VALUES)} more`),
    tally.filter(([kind]) => kind < 0).map(key),
    ["error", "warning"].map(tick),
  ];
}
