// The key to a colouring, with the number of nodes of each colour.

/** As many entries as there are colours, and the rest on request. */
function legendEntries(items, build, limit = PALETTE_SIZE) {
  const withRemark = (button) =>
    html(
      "span",
      { class: "key" },
      button,
      html("span", { class: "soft" }, "(their colours repeat)")
    );
  return fewThenAll(items, limit, build, withRemark);
}

/** With `pick`, the entries are buttons, and `picked` is the key of the one that is pressed. */
function legend(graph, colouring, nodes, pick, picked) {
  const tally = colouring.tally(nodes);
  const entry = ([kind, count]) => {
    const key = colouring.keyOf(kind);
    const pressable = pick && {
      type: "button",
      "aria-pressed": key === picked,
      onclick: () => pick(key)
    };
    return html(
      pick ? "button" : "span",
      { class: "key", "data-key": key, title: colouring.describe(kind), ...pressable },
      swatch(colouring.colour(kind), kind === HOLE),
      html("span", { class: "what" }, tail(colouring.describe(kind), 32)),
      html("span", { class: "soft" }, number(count))
    );
  };
  const tick = (severity) =>
    nodes.some((node) => graph.severity(node) === severity) &&
    html("span", { class: `key ${severity}` }, html("span", { class: "tick" }), severity);
  const values = tally.filter(([kind]) => kind >= 0);
  const isPickedLate = values
    .slice(PALETTE_SIZE)
    .some(([kind]) => colouring.keyOf(kind) === picked);
  return [
    legendEntries(values, entry, isPickedLate ? Infinity : PALETTE_SIZE),
    tally.filter(([kind]) => kind < 0).map(entry),
    ["error", "warning"].map(tick)
  ];
}
