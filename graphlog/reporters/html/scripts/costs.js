// Time or saved memory, as a tree of modules with kernels or tensors for leaves.

/** In the units that `graphlog profile` and `graphlog memory` print. */
function duration(microseconds) {
  if (microseconds < 1000) return `${microseconds.toFixed(microseconds >= 10 ? 0 : 1)} µs`;
  return microseconds < 1e6
    ? `${(microseconds / 1e3).toFixed(2)} ms`
    : `${(microseconds / 1e6).toFixed(2)} s`;
}

function byteSize(bytes) {
  const power = [4, 3, 2, 1].find((each) => bytes >= 1024 ** each);
  return power
    ? `${(bytes / 1024 ** power).toFixed(2)} ${" KMGT"[power]}iB`
    : `${bytes.toFixed(0)} B`;
}

const COST_KINDS = {
  time: { unit: duration, leaf: "kernel", colouring: "time" },
  memory: { unit: byteSize, leaf: "tensor", colouring: "saved bytes" }
};

class Costs {
  static #loaded = new Map();

  static async load(about) {
    const leaves = await blob(about.blob);
    if (!Costs.#loaded.has(about)) Costs.#loaded.set(about, new Costs(about, leaves));
    return Costs.#loaded.get(about);
  }

  /** Those that have a figure for some node of a drawn graph. */
  static ofGraph(graph) {
    const covers = (about) =>
      graph.ranks.includes(about.rank) && about.graphs.some((id) => graph.ids.includes(id));
    return Promise.all(report.costs.filter(covers).map(Costs.load));
  }

  /**
   * By path. A module has its `own` leaves, and `values`, by column, that include its children's.
   */
  modules = new Map();

  constructor(about, leaves) {
    Object.assign(this, about, COST_KINDS[about.name]);
    this.leaves = leaves;
    this.root = this.#module([]);
    for (const leaf of leaves) {
      const home = this.#module(moduleSteps(leaf.module));
      home.own.push(leaf);
      home.moduleClass ||= leaf.moduleClass;
      for (let module = home; module; module = module.parent)
        module.values[leaf.column] += leaf.value;
    }
  }

  #module(steps) {
    const path = steps.join(".");
    if (!this.modules.has(path)) {
      const parent = steps.length ? this.#module(steps.slice(0, -1)) : null;
      const values = Object.fromEntries(this.columns.map((column) => [column, 0]));
      this.modules.set(path, {
        path,
        name: steps.at(-1) ?? "all",
        parent,
        children: [],
        own: [],
        values
      });
      parent?.children.push(this.modules.get(path));
    }
    return this.modules.get(path);
  }

  /** A list such as `model.layers` is no step of the tree, and `layers.*` stands for that list. */
  find(path) {
    if (this.modules.has(path)) return this.modules.get(path);
    const list = path.replace(/(^|\.)\*$/, "");
    const parent = this.modules.get(moduleSteps(list).slice(0, -1).join("."));
    const children = parent?.children.filter((child) => child.path.startsWith(`${list}.`));
    if (!children?.length) return undefined;
    const sum = (column) => children.reduce((all, child) => all + child.values[column], 0);
    const values = Object.fromEntries(this.columns.map((column) => [column, sum(column)]));
    return { path: list, name: moduleSteps(list).at(-1), parent, children, own: [], values };
  }

  linkIfKnown(path) {
    return path && this.find(path) ? this.link(path) : undefined;
  }

  leavesWithin(module) {
    return [module.own, ...module.children.map((child) => this.leavesWithin(child))].flat();
  }

  link(path, column) {
    return link({ view: this.name, module: path, column });
  }

  /** Opens the node's graph, coloured by this cost. */
  linkToNode([graphId, name]) {
    return nodeLink(name, graphId, this, { colour: `cost:${this.name}` });
  }

  /** By node of the graph, the leaves that it has a part in, and its own `value`. */
  sharesIn(graph) {
    const numbers = new Map();
    const add = ([name, node]) =>
      numbers.set(`${graph.about.ids[graph.graph[node]]} ${name}`, node);
    graph.earlierNames.forEach(add);
    graph.name.forEach((name, node) => add([name, node]));
    const shares = new Map();
    for (const leaf of this.leaves) {
      for (const [graphId, name, value] of leaf.shares) {
        const node = numbers.get(`${graphId} ${name}`);
        if (node === undefined) continue;
        if (!shares.has(node)) shares.set(node, { value: 0, leaves: new Set(), readers: [] });
        shares.get(node).value += value;
        shares.get(node).leaves.add(leaf);
        const readers = leaf.readers.map((reader) => numbers.get(reader.join(" ")));
        shares.get(node).readers.push(...readers.filter((reader) => reader !== undefined));
      }
    }
    return shares;
  }
}
