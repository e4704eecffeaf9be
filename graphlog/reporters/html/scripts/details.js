// The side panel: the selected node's story, source and neighbourhood, or else the graph's
// findings.

const SOURCE_CONTEXT = 2; // lines

function graphDetails(graph) {
  const { about } = graph;
  const erased = graph.where(
    (node) => graph.is(node, "erased") && !graph.is(node, "dead") && !graph.is(node, "edge")
  ).length;
  const facts = [
    about.compile && `compile ${about.compile}`,
    plural(about.nodes, "node") + (erased ? `, of which passes removed ${number(erased)}` : ""),
    about.ids.length > 1 && plural(about.ids.length - 1, "subgraph"),
    report.manyRanks && about.on
  ];
  const callout = ([group, count]) => {
    const finding = report.findings[group];
    return html(
      "a",
      {
        class: `callout ${finding.severity}`,
        href: link({ graph: about.slug, show: group, first: 1 })
      },
      html("strong", {}, `${finding.rule} · ${plural(count, "node")}`),
      finding.title,
      finding.where && html("div", { class: "mono soft" }, finding.where)
    );
  };
  return [
    html("header", {}, html("h2", {}, about.id)),
    html("p", { class: "soft" }, present(facts).join(" · ")),
    html(
      "p",
      { class: "hint" },
      "Select a node to see where its number, label, module and line came from."
    ),
    about.findings.length > 0 && html("h3", {}, "Findings in this graph"),
    fewThenAll(
      [...about.findings].sort(([a], [b]) => a - b),
      30,
      callout
    )
  ];
}

function nodeDetails(explorer, node, story) {
  const { graph, colouring } = explorer;
  const { summary, history } = storyOf(explorer, node, story);
  const place = [
    graph.targets[graph.target[node]],
    graph.about.backward > 0 && graph.sideOf(node),
    report.manyRanks && graph.about.on
  ];
  const section = (title, content) =>
    present([content]).length > 0 && [html("h3", {}, title), content];
  return [
    html("header", {}, colouring.swatch(node), html("h2", {}, graph.title(node)), copyButton()),
    html("p", { class: "mono soft" }, present(place).join(" · ")),
    summary,
    section("Source", nodeSources(graph, node)),
    section(
      "Fix",
      isProblem(graph.finding[node]) &&
        html("p", {}, prose(report.findings[graph.finding[node]].remedy))
    ),
    section("Cost", nodeCosts(graph, node)),
    section("History", history),
    section("Neighbourhood", neighbourhood(explorer, node))
  ];
}

/** The owner's line and the node's own, among the traced lines around them. */
function nodeSources(graph, node) {
  const [has, home, owner] = [graph.site, graph.home, graph.ownerSite].map(
    (column) => graph.sites[column[node]]
  );
  const own = has.file || owner?.file ? has : home;
  const differ = owner?.file && own.file && owner.where !== own.where;
  const lit = present([
    owner?.file && { ...owner, tone: "owner", tag: differ && "true owner" },
    own.file &&
      (differ || !owner?.file) && { ...own, tone: differ ? "donor" : "taker", tag: differ && "has" }
  ]);
  return [...new Set(lit.map(({ file }) => file))].map((file) => {
    const { short, lines } = graph.files.get(file);
    const here = new Map(lit.filter((site) => site.file === file).map((site) => [site.line, site]));
    const missing = [...here.keys()].filter((line) => !lines.some(([known]) => known === line));
    const all = [...lines, ...missing.map((line) => [line, "(this line is not in the log)"])].sort(
      ([a], [b]) => a - b
    );
    const near = all.filter(([line]) =>
      [...here.keys()].some((other) => Math.abs(line - other) <= SOURCE_CONTEXT)
    );
    return sourceBlock(
      short,
      near.map(([line, text], index) => {
        const { tone, tag } = here.get(line) ?? {};
        const href = link({ graph: graph.about.slug, q: `${short}:${line}` });
        return {
          line,
          text,
          tone,
          href,
          tags: tag && badge(tone, tag),
          gap: index > 0 && near[index - 1][0] < line - 1
        };
      })
    );
  });
}

function copyButton() {
  const copy = async ({ target }) => {
    try {
      await navigator.clipboard.writeText(location.href);
      target.textContent = "Copied";
    } catch {
      target.textContent = "Copy the address bar";
    }
  };
  return html("button", { type: "button", onclick: copy }, "Copy link");
}
