// The first page. The answer comes first: the conclusion, what was not seen, and the findings.

function overview() {
  const undrawn = Object.entries(report.undrawn).map(
    ([purpose, count]) => `${number(count)} ${purpose}`
  );
  const section = (title, ...content) =>
    present(content).length > 0 && [html("h2", {}, title), content];
  return [
    html("h1", { class: report.tone }, capitalised(report.conclusion)),
    runFacts(),
    notices(report.gaps.map(gapText), "unseen"),
    notices([...report.caveats, ...report.notices].map(prose), "remarks"),
    findingCards(),
    report.costs.map((about) => section(capitalised(about.name), costCard(about))),
    section("Map", glanceCard()),
    section("Labels from stage to stage", fewThenAll(report.coverage, 8, coverageCard)),
    section(
      "Compiles",
      fewThenAll(
        report.compiles.filter(({ rows }) => rows.length),
        3,
        compileTable
      ),
      strayGraphs()
    ),
    html(
      "footer",
      {},
      !report.costs.some(({ name }) => name === "time") &&
        html(
          "p",
          {},
          prose("After `graphlog run --profile`, the report also shows the step and its peak.")
        ),
      !report.coverage.length &&
        html(
          "p",
          {},
          "A labelled compile recorded with GRAPHLOG=annotation,passes " +
            "also gets a picture of its labels from stage to stage."
        ),
      undrawn.length > 0 &&
        html(
          "p",
          {},
          `Graphs that PyTorch traced along the way are not drawn: ${undrawn.join(", ")}.`
        ),
      html("p", {}, `Written by graphlog ${report.version}.`)
    )
  ];
}

/** Which run this is, in one line that opens to show the rest. */
function runFacts() {
  const command = report.command || "(the command is not in the log)";
  const facts = [
    ["command", command],
    ["events", number(report.events)],
    ...Object.entries(report.versions).reverse()
  ];
  return html(
    "details",
    { class: "run" },
    html(
      "summary",
      {},
      `${capitalised(report.run)} · ${report.ranks} · `,
      html("span", { class: "command mono", title: command }, command)
    ),
    html(
      "dl",
      { class: "facts" },
      facts.map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value)))
    )
  );
}

const gapText = ({ cause, remedy }) => [
  html("strong", {}, "Not seen: "),
  prose(cause),
  ". ",
  html("strong", {}, "What to do: "),
  prose(remedy),
  "."
];

/** Only the first two are open, to leave room for the first finding. */
function notices(texts, kind) {
  const items = fewThenAll(texts, 2, (text) => html("li", {}, text));
  return texts.length > 0 && html("ul", { class: `notices ${kind}` }, items);
}

/** The graph to look at first: the one with most errors, or else the largest with a backward. */
function mainGraph() {
  const weight = (about) => [
    problemsIn(about, "error"),
    problemsIn(about, "warning"),
    about.backward,
    about.nodes
  ];
  const heavier = (a, b) =>
    weight(b)
      .map((value, index) => value - weight(a)[index])
      .find(Boolean) ?? 0;
  return [...report.graphs].sort(heavier)[0];
}

function glanceCard() {
  const about = mainGraph();
  if (!about) return null;
  const map = html("div", { class: "map" });
  Graph.load(about)
    .then((graph) => {
      const colouring = colouringOf(graph, colourChoices(graph)[0][0]);
      const inner = graph.where((node) => !graph.is(node, "edge") && !graph.is(node, "dead"));
      const band = (side, text) => {
        const [canvas, nodes] = [
          html("canvas"),
          inner.filter((node) => graph.sideOf(node) === side)
        ];
        new Strip(canvas, side, (node) => location.assign(link(graph.place(node)))).show({
          graph,
          colouring,
          nodes
        });
        return nodes.length > 0 && [html("span", { class: "direction" }, text), canvas];
      };
      fill(
        map,
        band("forward", about.backward ? "forward →" : "nodes →"),
        band("backward", "← backward"),
        html("div", { class: "keys" }, legend(graph, colouring, inner))
      );
    })
    .catch(fail);
  return html(
    "div",
    { class: "card glance" },
    html("h3", {}, html("a", { href: link({ graph: about.slug }) }, graphTitle(about))),
    map
  );
}
