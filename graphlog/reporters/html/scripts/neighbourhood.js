// The selected node with what it reads and what reads it, two steps each way, drawn top to bottom.

const HOOD = { width: 400, layerHeight: 42, boxHeight: 22, perLayer: 4, steps: 2, letter: 6.7 };

function neighbourhood(explorer, centre) {
  const { graph } = explorer;
  const seen = new Set([centre]);
  const reach = (next) => {
    const layers = [];
    for (let from = [centre]; layers.length < HOOD.steps; from = layers.at(-1).nodes) {
      const all = [...new Set(from.flatMap(next))].filter((node) => !seen.has(node));
      if (!all.length) break;
      const nodes = all.slice(0, all.length > HOOD.perLayer ? HOOD.perLayer - 1 : undefined);
      nodes.forEach((node) => seen.add(node));
      layers.push({ nodes, more: all.length - nodes.length });
    }
    return layers;
  };
  const above = reach((node) => graph.reads(node)).reverse();
  const layers = [...above, { nodes: [centre], more: 0 }, ...reach((node) => graph.readers(node))];

  const boxes = new Map();
  const remainders = layers.map(({ nodes, more }, level) => {
    const slot = HOOD.width / Math.max(nodes.length + (more > 0), 2);
    const start = (HOOD.width - slot * (nodes.length + (more > 0) - 1)) / 2;
    const y = level * HOOD.layerHeight + HOOD.boxHeight / 2 + 2;
    nodes.forEach((node, place) => boxes.set(node, { x: start + place * slot, y, room: slot - 8 }));
    return (
      more > 0 &&
      svg("text", { class: "more", x: start + nodes.length * slot, y }, `${number(more)} more`)
    );
  });
  const edges = [...boxes].flatMap(([node, to]) =>
    graph.reads(node).map((input) => boxes.has(input) && hoodEdge(boxes.get(input), to))
  );
  const arrow = svg(
    "marker",
    {
      id: "arrow",
      viewBox: "0 0 6 6",
      refX: 1,
      refY: 3,
      markerWidth: 6,
      markerHeight: 6,
      orient: "auto"
    },
    svg("path", { d: "M0 0L6 3L0 6z" })
  );
  const height = (layers.length - 1) * HOOD.layerHeight + HOOD.boxHeight + 4;
  return svg(
    "svg",
    {
      class: "neighbourhood",
      viewBox: `0 0 ${HOOD.width} ${height}`,
      style: { "max-height": `${height * 1.1}px` }
    },
    arrow,
    edges,
    remainders,
    [...boxes].map(([node, box]) => hoodBox(explorer, node, box, node === centre))
  );
}

function hoodEdge(from, to) {
  const [start, end] = [from.y + HOOD.boxHeight / 2, to.y - HOOD.boxHeight / 2 - 5];
  let curve = [from.x, start + 12, to.x, end - 12, to.x, end];
  if (to.y <= from.y) {
    curve = [from.x, start + 16, to.x, start + 16, to.x, to.y + HOOD.boxHeight / 2 + 5];
  } else if (to.y - from.y > HOOD.layerHeight) {
    const bow = from.x + to.x < HOOD.width ? -110 : 110; // around the layers between
    curve = [from.x + bow, start + 10, to.x + bow, end - 10, to.x + bow / 12, end + 2];
  }
  return svg("path", { d: `M${from.x} ${start}C${curve.join(" ")}`, "marker-end": "url(#arrow)" });
}

function hoodBox(explorer, node, { x, y, room }, isCentre) {
  const { graph, colouring } = explorer;
  const [name, kind] = [graph.name[node], colouring.kind[node]];
  const letters = Math.floor((room - 10) / HOOD.letter);
  const text = name.length > letters ? `${name.slice(0, letters - 4)}…${name.slice(-3)}` : name;
  const width = text.length * HOOD.letter + 14;
  const classes = `${isCentre ? "centre" : ""} ${kind === HOLE ? "hole" : ""}`;
  return svg(
    "a",
    { href: explorer.linkTo(node), class: classes, style: { "--colour": colouring.colour(kind) } },
    svg("title", {}, `${name} = ${graph.targets[graph.target[node]]}\n${colouring.describe(kind)}`),
    svg("rect", {
      x: x - width / 2,
      y: y - HOOD.boxHeight / 2,
      width,
      height: HOOD.boxHeight,
      rx: 6
    }),
    svg("text", { x, y }, text)
  );
}
