// One graph's nodes. A node is an index into the columns that drawing.py wrote.

const SIDES = ["forward", "backward"];
const bySide = (make) => Object.fromEntries(SIDES.map((side) => [side, make(side)]));
const TIE_TONES = {
  donor: "donor",
  owner: "owner",
  "owner’s module": "owner",
  "copied to": "taker",
  "reads it": "taker",
  "owned by its line": "owner"
};

class Graph {
  static #loaded = new Map();

  static async load(about) {
    const [data, costs] = await Promise.all([blob(about.blob), Costs.ofGraph(about)]);
    if (!Graph.#loaded.has(about)) Graph.#loaded.set(about, new Graph(about, data, costs));
    return Graph.#loaded.get(about);
  }

  constructor(about, data, costs) {
    Object.assign(this, data.columns);
    this.about = about;
    this.size = this.name.length;
    this.paths = data.paths;
    this.earlierNames = data.earlierNames;
    this.wordLists = data.words;
    this.targets = data.targets;
    this.storyBlobs = data.stories;
    this.classes = new Map(data.classes);
    this.files = new Map(data.files.map(([file, short, lines]) => [file, { short, lines }]));
    this.labelSets = data.labels.map((pairs) => new Map(pairs));
    this.labelTexts = data.labels.map((pairs) => pairs.map((pair) => pair.join("=")).join(", "));
    this.sites = data.sites.map(([module, file, line]) => ({
      module,
      file,
      line,
      where: file ? `${this.files.get(file).short}:${line}` : ""
    }));
    this.moduleDepths = moduleDepths(this.sites);
    this.costs = costs.map((each) => ({ costs: each, shares: each.sharesIn(this) }));
  }

  is(node, flag) {
    return (this.flags[node] & report.flags[flag]) !== 0;
  }

  sideOf(node) {
    return this.is(node, "backward") ? "backward" : "forward";
  }

  where(test) {
    const nodes = [];
    for (let node = 0; node < this.size; node++) if (test(node)) nodes.push(node);
    return nodes;
  }

  severity(node) {
    return this.finding[node] < 0 ? undefined : report.findings[this.finding[node]].severity;
  }

  #subgraphName(node) {
    const index = this.graph[node];
    return index ? this.paths[index] || this.about.ids[index] : "";
  }

  title(node) {
    return [this.#subgraphName(node), this.name[node]].filter(Boolean).join("/");
  }

  /** As the address names it. */
  place(node) {
    return { graph: this.about.slug, subgraph: this.#subgraphName(node), node: this.name[node] };
  }

  /** The nodes that have this name, and then those that had it before they were renamed. */
  named(name) {
    const renamed = this.earlierNames
      .filter(([earlier]) => earlier === name)
      .map(([, node]) => node);
    return [...this.where((node) => this.name[node] === name), ...renamed];
  }

  /** `subgraph` is its path or its id. */
  find(name, subgraph = "") {
    return this.named(name).find((node) =>
      [this.#subgraphName(node), this.about.ids[this.graph[node]]].includes(subgraph)
    );
  }

  reads(node) {
    return this.inputs[node].map((distance) => node - distance);
  }

  readers(node) {
    return this.where((user) => this.inputs[user].includes(user - node));
  }

  /**
   * The forward nodes of the true owner's module and line: the live ones with its labels, if there
   * are any.
   * A line that traced no node itself, such as a Function's `apply`, is stood in for by its module.
   */
  owners(node) {
    const site = this.ownerSite[node];
    if (!(site > 0) || !this.about.backward) return { nodes: [] };
    const forward = (test) =>
      this.where((n) => test(n) && n !== node && !this.is(n, "backward") && !this.is(n, "edge"));
    const prefer = (nodes, test) => (nodes.some(test) ? nodes.filter(test) : nodes);
    const { module } = this.sites[site];
    const onLine = forward((n) => this.site[n] === site);
    const found =
      onLine.length || !module
        ? onLine
        : forward((n) => this.sites[this.site[n]].module === module);
    const nodes = prefer(
      prefer(found, (n) => this.labels[n] === this.ownerLabels[node]),
      (n) => !this.is(n, "dead")
    );
    return { nodes, tie: onLine.length ? "owner" : "owner’s module" };
  }

  /**
   * The nodes tied to this one, each with the names of its ties. Where the question is about
   * memory, a saved tensor is tied only to its readers.
   */
  ties(node, isAboutMemory) {
    const ties = new Map();
    const tie = (nodes, kind) =>
      nodes.forEach((n) => n !== node && ties.set(n, [...(ties.get(n) ?? []), kind]));
    const readers = this.costs.flatMap(({ shares }) => shares.get(node)?.readers ?? []);
    tie([...new Set(readers)], "reads it");
    if (isAboutMemory && readers.length) return ties;
    tie(this.donor[node] >= 0 ? [this.donor[node]] : [], "donor");
    const owners = this.owners(node);
    tie(owners.nodes, owners.tie);
    if (!this.is(node, "backward")) {
      tie(
        this.where((n) => this.donor[n] === node),
        "copied to"
      );
      const [site, labels] = [this.site[node], this.labels[node]];
      const owned = (n) =>
        this.ownerSite[n] === site &&
        this.ownerLabels[n] === labels &&
        !ties.has(n) &&
        !this.is(n, "dead");
      if (site && !this.is(node, "edge")) tie(this.where(owned), "owned by its line");
    }
    return ties;
  }

  async story(node) {
    const stories = await blob(this.storyBlobs[Math.floor(node / report.storiesPerBlob)]);
    return stories[node % report.storiesPerBlob];
  }
}
