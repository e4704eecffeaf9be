// Colours nodes by their time or their saved bytes. Each shade stands for four times as much as the
// one before.

const SHADES = 5;

class CostColouring extends Colouring {
  constructor(graph, { costs, shares }) {
    const most = [...shares.values()].reduce((max, { value }) => Math.max(max, value), 0);
    const bounds = Array.from(
      { length: SHADES },
      (_, shade) => shade && most / 4 ** (SHADES - shade)
    );
    const values = bounds.map((bound, shade) =>
      shade ? `from ${costs.unit(bound)}` : `under ${costs.unit(bounds[1])}`
    );
    const valueOf = (node) => shares.get(node)?.value;
    const kind = Int32Array.from(graph.name, (_, node) =>
      valueOf(node) ? bounds.findLastIndex((bound) => valueOf(node) >= bound) : NO_VALUE
    );
    super(costs.colouring, values, kind);
    this.figure = (node) => valueOf(node) > 0 && costs.unit(valueOf(node));
    this.costOf = (node) => valueOf(node) ?? 0;
    this.unit = costs.unit;
    this.whole = [...shares.values()].reduce((sum, { value }) => sum + value, 0);
  }

  #sumOf(nodes) {
    return nodes.reduce((sum, node) => sum + this.costOf(node), 0);
  }

  /** The bar is as long as the module's share of the graph's cost. */
  bar(nodes) {
    const element = super.bar(nodes, this.costOf);
    element.append(html("span", { style: { flex: `${this.whole - this.#sumOf(nodes)} 1 0` } }));
    return element;
  }

  amountOf(nodes) {
    return this.unit(this.#sumOf(nodes));
  }

  colour(kind) {
    return kind < 0 ? "var(--line)" : `var(--heat${kind})`;
  }

  /** The costliest node must show, however many share its cell. */
  kindOfCell(kinds) {
    return Math.max(...kinds);
  }
}

/** `id` is one of `colourChoices`. */
function colouringOf(graph, id) {
  const [by, detail] = [id.slice(0, id.indexOf(":")), id.slice(id.indexOf(":") + 1)];
  if (by !== "cost") return Colouring.byMetadata(graph, by, detail);
  return new CostColouring(
    graph,
    graph.costs.find(({ costs }) => costs.name === detail)
  );
}
