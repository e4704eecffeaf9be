// One side of a graph as a band of colour. The backward runs right to left, so a layer lies under
// its forward.

class Strip {
  #scene = null;

  constructor(canvas, side, choose) {
    this.canvas = canvas;
    this.isBackward = side === "backward";
    const on = (type, act) =>
      canvas.addEventListener(type, (event) => {
        const node = this.#nodeAt(event.offsetX);
        if (node !== undefined) act(node);
      });
    on("click", choose);
    on("mousemove", (node) => {
      const { graph, colouring } = this.#scene;
      canvas.title = `${graph.title(node)}: ${colouring.describe(colouring.kind[node])}`;
    });
    new ResizeObserver(() => this.#paint()).observe(canvas);
    addEventListener("themechange", () => this.#paint());
  }

  /**
   * `scene` has graph, colouring and nodes, and may have `wanted` (the rest are dimmed) and `marks`
   * (node: colour).
   */
  show(scene) {
    this.#scene = scene;
    this.#paint();
  }

  #nodeAt(x) {
    const share = x / this.canvas.clientWidth;
    const nodes = this.#scene?.nodes ?? [];
    return nodes[
      Math.min(Math.floor((this.isBackward ? 1 - share : share) * nodes.length), nodes.length - 1)
    ];
  }

  #paint() {
    const { canvas } = this;
    if (!this.#scene || !canvas.clientWidth) return;
    const { graph, colouring, nodes, wanted, marks } = this.#scene;
    const scale = devicePixelRatio;
    const width = (canvas.width = Math.round(canvas.clientWidth * scale));
    canvas.height = Math.round(canvas.clientHeight * scale);
    const pen = canvas.getContext("2d");
    const style = getComputedStyle(canvas);
    const resolved = new Map();
    const box = (colour, left, right, top, height) => {
      if (!resolved.has(colour))
        resolved.set(colour, style.getPropertyValue(colour.slice("var(".length, -1)));
      pen.fillStyle = resolved.get(colour);
      pen.fillRect(
        this.isBackward ? width - right : left,
        top * scale,
        right - left,
        height * scale
      );
    };

    // A cell is one node or, where nodes outnumber pixels, several. A hole or a finding is never
    // averaged away.
    const cells = Math.min(nodes.length, Math.floor(width / scale));
    const gap = width / cells >= 6 * scale ? Math.round(scale) : 0;
    const marked = [];
    for (let cell = 0; cell < cells; cell++) {
      const members = nodes.slice(
        Math.floor((cell * nodes.length) / cells),
        Math.floor(((cell + 1) * nodes.length) / cells)
      );
      const [left, right] = [
        Math.round((cell * width) / cells),
        Math.round(((cell + 1) * width) / cells) - gap
      ];
      const shown = wanted ? members.filter((node) => wanted[node]) : members;
      const kinds = (shown.length ? shown : members).map((node) => colouring.kind[node]);
      const holes = kinds.filter((kind) => kind === HOLE).length;
      pen.globalAlpha = shown.length ? 1 : 0.16;
      box(colouring.colour(colouring.kindOfCell(kinds)), left, right, 6, 21);
      if (holes) {
        const height = Math.max(4, Math.round((21 * holes) / kinds.length));
        box("var(--panel)", left, right, 27 - height, height);
        pen.globalAlpha *= 0.2;
        box(colourOf(HOLE), left, right, 27 - height, height);
        pen.globalAlpha = shown.length ? 1 : 0.16;
        for (const top of [27 - height, 26]) box(colourOf(HOLE), left, right, top, 1);
      }
      const severity = ["error", "warning"].find((level) =>
        members.some((node) => graph.severity(node) === level)
      );
      if (severity) box(`var(--${severity})`, left, right + gap, 29, 4);
      const mark = marks?.size && members.find((node) => marks.has(node));
      if (marks?.has(mark)) marked.push([marks.get(mark), left, Math.max(right, left + 3 * scale)]);
    }
    pen.globalAlpha = 1;
    for (const [colour, left, right] of marked) box(colour, left, right, 0, 4);
  }
}
