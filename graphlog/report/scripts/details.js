// The side panel: the selected node's story, source and neighbourhood, or else the graph's findings.

const SOURCE_CONTEXT = 2; // lines
const SEVERITIES = ["error", "warning", "note"];

function graphDetails(graph) {
  const { about } = graph;
  const facts = [about.compile && `compile ${about.compile}`, plural(about.nodes, "node"),
    about.subgraphs > 0 && plural(about.subgraphs, "subgraph"), report.manyRanks && about.on];
  const callout = ([group, count]) => {
    const finding = report.findings[group];
    return html("a", { class: `callout ${finding.severity}`, href: link({ graph: about.slug, finding: group }) },
      html("strong", {}, `${finding.rule} · ${plural(count, "node")}`), finding.title,
      finding.where && html("div", { class: "mono soft" }, finding.where));
  };
  return [
    html("header", {}, html("h2", {}, about.id)),
    html("p", { class: "soft" }, present(facts).join(" · ")),
    html("p", { class: "hint" }, "Select a node to see where its number, label, module and line came from."),
    about.findings.length > 0 && html("h3", {}, "Findings in this graph"),
    fewThenAll([...about.findings].sort(([a], [b]) => a - b), 30, callout),
  ];
}

function nodeDetails({ graph, colouring }, node, story) {
  const verdicts = story.filter(([topic]) => SEVERITIES.includes(topic));
  const lines = story.filter(([topic]) => topic !== "code" && !SEVERITIES.includes(topic));
  const targets = new Map([["donor", graph.donor[node]], ["true owner", graph.owners(node).nodes[0]]]);
  const storyLine = ([topic, text]) => [
    html("dt", { class: { donor: "donor", "true owner": "owner" }[topic] }, topic),
    html("dd", {}, targets.get(topic) >= 0 ? html("a", { href: graph.link(targets.get(topic)) }, text) : text),
  ];
  const callout = ([severity, text]) => {
    const [, rule, message] = /^(?:\[(\S+)\] )?(.*)$/s.exec(text);
    return html("p", { class: `callout ${severity}` }, html("strong", {}, rule ? `${severity}[${rule}]` : severity), message);
  };
  const finding = report.findings[graph.finding[node]];
  const sources = nodeSources(graph, node);
  const place = [graph.targets[graph.target[node]], graph.about.backward > 0 && graph.sideOf(node), report.manyRanks && `rank ${graph.about.rank}`];
  return [
    html("header", {}, colouring.swatch(node), html("h2", {}, graph.title(node)), copyButton(graph.link(node))),
    html("p", { class: "mono soft" }, present(place).join(" · ")),
    verdicts.map(callout),
    html("h3", {}, "Story"), html("dl", { class: "story" }, lines.map(storyLine)),
    sources.length > 0 && [html("h3", {}, "Source"), sources],
    html("h3", {}, "Neighbourhood"), neighbourhood(graph, colouring, node),
    isProblem(graph.finding[node]) && [html("h3", {}, "What you can do"), html("p", {}, prose(finding.remedy))],
  ];
}

/** The owner's line and the node's own, among the traced lines around them. */
function nodeSources(graph, node) {
  const [own, owner] = [graph.sites[graph.site[node]], graph.sites[graph.ownerSite[node]]];
  const differ = owner?.file && own.file && owner.where !== own.where;
  const lit = present([
    owner?.file && { ...owner, tone: "owner", tag: differ && "true owner" },
    own.file && (differ || !owner?.file) && { ...own, tone: differ ? "donor" : "taker", tag: differ && "has" },
  ]);
  return [...new Set(lit.map(({ file }) => file))].map((file) => {
    const { short, lines } = graph.files.get(file);
    const here = new Map(lit.filter((site) => site.file === file).map((site) => [site.line, site]));
    const missing = [...here.keys()].filter((line) => !lines.some(([known]) => known === line));
    const all = [...lines, ...missing.map((line) => [line, "(this line is not in the log)"])].sort(([a], [b]) => a - b);
    const near = all.filter(([line]) => [...here.keys()].some((other) => Math.abs(line - other) <= SOURCE_CONTEXT));
    return sourceBlock(short, near.map(([line, text], index) => {
      const { tone, tag } = here.get(line) ?? {};
      const href = link({ graph: graph.about.slug, q: `${short}:${line}` });
      return { line, text, tone, href, tags: tag && badge(tone, tag), gap: index > 0 && near[index - 1][0] < line - 1 };
    }));
  });
}

function copyButton(hash) {
  const copy = async ({ target }) => {
    try {
      await navigator.clipboard.writeText(new URL(hash, location.href).href);
      target.textContent = "Copied";
    } catch {
      target.textContent = "Copy the address bar";
    }
  };
  return html("button", { type: "button", onclick: copy }, "Copy link");
}
