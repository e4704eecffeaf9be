// Each label from stage to stage of a compile. A shorter bar has fewer nodes, and only red means
// that a label was lost.

function coverageCard(chart) {
  const { key, stages } = chart;
  const values = [...new Set(stages.flatMap((stage) => stage.values.map(([value]) => value)))].sort(
    naturally
  );
  const colour = (value) => colourOf(values.indexOf(value));
  const entry = (paint, text) =>
    html(
      "span",
      { class: "key", title: text },
      swatch(paint),
      html("span", { class: "what" }, text)
    );
  const where = [
    chart.compile ? `compile ${chart.compile}` : stages[0].graph,
    report.manyRanks && chart.on
  ];
  return html(
    "article",
    { class: "card coverage" },
    html("h3", {}, `label ${key} `, badge("", present(where).join(", "))),
    html(
      "div",
      { class: "keys" },
      legendEntries(values, (value) => entry(colour(value), `${key}=${value}`)),
      entry(colourOf(HOLE), `lost its ${key}`),
      entry(colourOf(NO_VALUE), `no ${key}`)
    ),
    html(
      "table",
      {},
      tableHead(["after", "", "nodes", "with the label", "lost it"]),
      html(
        "tbody",
        {},
        stages.map((_, index) => stageRow(chart, index, colour))
      )
    )
  );
}

function stageRow(chart, index, colour) {
  const { key, stages } = chart;
  const { name, graph, total, values, lost } = stages[index];
  const labelled = values.reduce((sum, [, count]) => sum + count, 0);
  const parts = [
    ...[...values]
      .sort(([a], [b]) => naturally(a, b))
      .map(([value, count]) => [colour(value), count, `${key}=${value}`]),
    [colourOf(HOLE), lost, `lost its ${key}`],
    [colourOf(NO_VALUE), total - labelled - lost, `no ${key}`]
  ];
  const stageBar = bar(
    parts.map(([paint, count, text]) => [paint, count, `${text}: ${number(count)}`])
  );
  stageBar.style.width = `${(100 * total) / Math.max(1, ...stages.map((stage) => stage.total))}%`;

  const earlier = stages.slice(0, index).findLast((stage) => stage.graph === graph) ?? {
    total,
    lost
  };
  const change = (now, before) =>
    now !== before &&
    html(
      "span",
      { class: "soft" },
      ` (${number(Math.abs(now - before))} ${now < before ? "fewer" : "more"})`
    );
  const about = drawnGraph(graph, chart);
  const href = about && link({ graph: about.slug, colour: `label:${key}`, key: HOLE_KEY });
  return html(
    "tr",
    { class: "stage" },
    html("td", {}, name),
    html("td", { class: "picture" }, stageBar),
    html("td", { class: "nodes" }, number(total), change(total, earlier.total)),
    html("td", { class: "labelled" }, number(labelled)),
    html(
      "td",
      { class: "lost" },
      lost
        ? [html("a", { href }, number(lost)), earlier.lost > 0 && change(lost, earlier.lost)]
        : "0"
    )
  );
}
