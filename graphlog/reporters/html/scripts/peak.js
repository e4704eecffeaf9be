// Memory over a step, what is alive at a chosen moment, and what checkpointing would gain.

const CHART_COLUMNS = 600;
const CHART_HEIGHT = 200;
const MOST_MODULES_STACKED = 9;

function peakView(peak, costs) {
  const holder = html("div");
  blob(peak.blob)
    .then((data) => fill(holder, new MemoryChart(peak, data, costs).elements))
    .catch(fail);
  return [
    sentences(peak.sentences.slice(1)),
    notices(peak.notes, "remarks"),
    holder,
    html("h2", {}, "The peak by module"),
    new TreeTable(peak.tree, (name) => costs.linkIfKnown(name)).element,
    peak.tradeOff.length > 0 && [html("h2", {}, "What checkpointing gains"), tradeOff(peak)]
  ];
}

class MemoryChart {
  #chart = svg("svg", {
    viewBox: `0 0 ${CHART_COLUMNS} ${CHART_HEIGHT}`,
    preserveAspectRatio: "none",
    role: "img",
    "aria-label": "Memory over the step"
  });
  #keys = html("div");
  #alive = html("div", { id: "alive" });

  constructor(peak, { allocations, details }, costs) {
    this.peak = peak;
    this.costs = costs;
    this.tensors = allocations.map(([start, end, bytes, detail]) => {
      const [kind, what, module, where, graph, node] = details[detail];
      const times = { start: start ?? -Infinity, end: end ?? Infinity };
      return { ...times, bytes, kind, what, module, where, graph, node };
    });
    this.elements = [peak.time !== null && this.#card(), this.#alive];
    this.#listAlive(peak.time ?? 0);
  }

  #card() {
    this.changes = this.tensors
      .flatMap((tensor) => [
        { time: tensor.start, bytes: tensor.bytes, tensor },
        { time: tensor.end, bytes: -tensor.bytes, tensor }
      ])
      .filter(({ time }) => time < Infinity)
      .sort((a, b) => (a.time === b.time ? a.bytes - b.bytes : a.time - b.time));
    this.length = Math.max(this.changes.at(-1).time, 1);
    const choose = ({ target }) => this.#listAlive(this.columns[target.value].time);
    const slider = html("input", {
      type: "range",
      id: "moment",
      "aria-label": "The moment whose tensors are listed",
      max: CHART_COLUMNS - 1,
      value: this.#columnAt(this.peak.time),
      oninput: choose
    });
    this.#chart.addEventListener("click", ({ offsetX }) => {
      slider.value = Math.floor((offsetX / this.#chart.clientWidth) * CHART_COLUMNS);
      choose({ target: slider });
    });
    const stacking = html(
      "select",
      { id: "stacking", oninput: ({ target }) => this.#draw(target.value) },
      options(["kind", "module"].map((by) => [by, by]))
    );
    this.#draw("kind");
    const choice = html("label", {}, "Stack by ", stacking);
    return html("div", { class: "card memory-chart" }, choice, this.#chart, slider, this.#keys);
  }

  #columnAt(time) {
    return Math.max(
      0,
      Math.min(Math.floor((time / this.length) * CHART_COLUMNS), CHART_COLUMNS - 1)
    );
  }

  #isAlive(tensor, time) {
    return tensor.start <= time && time < tensor.end;
  }

  /** The names of the layers of the chart, and a function that gives a tensor's. */
  #layers(by) {
    if (by === "kind") return [this.peak.kinds, (tensor) => tensor.kind];
    const shortened = new Map();
    const bytes = new Map();
    for (const tensor of this.tensors) {
      if (!shortened.has(tensor.module)) shortened.set(tensor.module, moduleAt(tensor.module, 2));
      const name = shortened.get(tensor.module);
      if (this.#isAlive(tensor, this.peak.time))
        bytes.set(name, (bytes.get(name) ?? 0) + tensor.bytes);
    }
    const largest = [...bytes.keys()].sort((a, b) => bytes.get(b) - bytes.get(a));
    const names = largest.slice(0, MOST_MODULES_STACKED).sort(naturally);
    const layerOf = ({ module }) =>
      names.find((name) => name === shortened.get(module)) ?? "the rest";
    return [[...names, "the rest"], layerOf];
  }

  /** Each column shows the moment within it at which most is in use. */
  #draw(by) {
    const [names, layerOf] = this.#layers(by);
    const sums = names.map(() => 0);
    let [total, next] = [0, 0];
    this.columns = Array.from({ length: CHART_COLUMNS }, (_, column) => {
      let most = { total, sums: [...sums], time: (column * this.length) / CHART_COLUMNS };
      for (; this.changes[next] && this.#columnAt(this.changes[next].time) <= column; next++) {
        const { time, bytes, tensor } = this.changes[next];
        sums[names.indexOf(layerOf(tensor))] += bytes;
        total += bytes;
        if (total > most.total) most = { total, sums: [...sums], time: Math.max(time, -1) };
      }
      return most;
    });
    const highest = Math.max(...this.columns.map((column) => column.total), 1);
    const area = (layer) => {
      const edge = this.columns.map(({ sums }, x) => {
        const below = sums.slice(0, layer + 1).reduce((a, b) => a + b);
        return `V${CHART_HEIGHT * (1 - below / highest)}H${x + 1}`;
      });
      const outline = `M0 ${CHART_HEIGHT}${edge.join("")}V${CHART_HEIGHT}Z`;
      return svg("path", { d: outline, style: { fill: colourOf(layer) } });
    };
    const x = this.#columnAt(this.peak.time) + 0.5;
    const mark = svg("path", { class: "peak-mark", d: `M${x} 0V${CHART_HEIGHT}` });
    fill(this.#chart, [...names.keys()].reverse().map(area), mark);
    const keys = names.map((name, layer) => [name, colourOf(layer)]);
    const isUsed = (_, layer) => this.columns.some(({ sums }) => sums[layer] > 0);
    fill(this.#keys, colourKeys([...keys.filter(isUsed), ["the peak", "var(--text)"]]));
  }

  #listAlive(time) {
    const alive = this.tensors.filter((tensor) => this.#isAlive(tensor, time));
    const total = alive.reduce((sum, tensor) => sum + tensor.bytes, 0);
    const when = time === (this.peak.time ?? 0) ? "the peak" : duration(Math.max(time, 0));
    const row = ({ bytes, kind, what, module, where, graph, node }) =>
      html(
        "tr",
        {},
        html("td", { class: "figure" }, byteSize(bytes)),
        html("td", {}, kind),
        html("td", { class: "mono" }, what),
        html("td", {}, module, " ", html("span", { class: "soft" }, where)),
        html("td", { class: "mono" }, node && nodeName(this.costs, [graph, node]))
      );
    const columns = [
      ["size", ({ bytes }) => bytes],
      ["kind", ({ kind }) => kind],
      ["tensor", ({ what }) => what],
      ["owner", ({ module }) => module],
      ["node"]
    ];
    alive.sort((a, b) => b.bytes - a.bytes);
    fill(
      this.#alive,
      html("h2", {}, `Alive at ${when}: ${byteSize(total)} in ${plural(alive.length, "tensor")}`),
      sortedTable("alive", columns, alive, row)
    );
  }
}

function tradeOff(peak) {
  const row = ({ cells: [bytes, time, modules], warnings, code }) =>
    html(
      "tr",
      {},
      html("td", { class: "figure" }, bytes),
      html("td", { class: "figure" }, time),
      html(
        "td",
        {},
        html(
          "details",
          {},
          html("summary", {}, modules),
          sentences(warnings),
          html("pre", { class: "mono" }, code)
        )
      )
    );
  const columns = [["predicted peak"], ["added time"], ["checkpoint"]];
  return sortedTable("trade-off", columns, peak.tradeOff, row);
}
