// The first page: the run, its findings and its compiles.

const CACHE_NAMES = { aot_autograd: "AOTAutograd", fx_graph: "FX graph" };

function verdictTone() {
  const worst = report.findings[0]?.severity;
  return worst === "error" || worst === "warning" ? worst : report.checked ? "good" : "warning";
}

function overview() {
  const findings = [...report.findings.entries()];
  const [problems, notes] = [findings.filter(([group]) => isProblem(group)), findings.filter(([group]) => !isProblem(group))];
  const facts = [
    ["run", report.runs.join(", ") || "unknown"], ["recorded on", report.ranks],
    ["events", number(report.events)], ...Object.entries(report.versions).reverse(),
  ];
  const undrawn = Object.entries(report.undrawn).map(([purpose, count]) => `${number(count)} ${purpose}`);
  const section = (title, ...content) => present(content).length > 0 && [html("h2", {}, title), content];
  return [
    html("h1", { class: verdictTone() }, report.conclusion[0].toUpperCase() + report.conclusion.slice(1)),
    html("p", { class: "command mono" }, report.command || "(the command is not in the log)"),
    html("dl", { class: "facts" }, facts.map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value)))),
    glanceCard(),
    section("What this report does not show", report.notices.length > 0 &&
      html("div", { class: "card notices" }, html("ul", {}, report.notices.map((notice) => html("li", {}, notice))))),
    section("Compiles", fewThenAll(report.compiles.filter(({ rows }) => rows.length), 3, compileTable), strayGraphs()),
    section("Findings", fewThenAll(problems, 20, findingCard), notes.length > 0 &&
      html("details", {}, html("summary", {}, `${plural(notes.length, "note")} on what is by design`), fewThenAll(notes, 20, findingCard))),
    section("Labels from stage to stage", fewThenAll(report.coverage, 8, coverageCard)),
    html("footer", {},
      !report.coverage.length && html("p", {}, "A labelled compile recorded with GRAPHLOG=annotation,passes also gets a picture of its labels from stage to stage."),
      undrawn.length > 0 && html("p", {}, `Graphs that PyTorch traced along the way are not drawn: ${undrawn.join(", ")}.`),
      html("p", {}, `Written by graphlog ${report.version}.`)),
  ];
}

function problemsIn(about, severity) {
  return about.findings.reduce((sum, [group, count]) => sum + (report.findings[group].severity === severity ? count : 0), 0);
}

/** The graph to look at first: the one with most errors, or else the largest with a backward. */
function mainGraph() {
  const weight = (about) => [problemsIn(about, "error"), problemsIn(about, "warning"), about.backward, about.nodes];
  const heavier = (a, b) => weight(b).map((value, index) => value - weight(a)[index]).find(Boolean) ?? 0;
  return [...report.graphs].sort(heavier)[0];
}

function glanceCard() {
  const about = mainGraph();
  if (!about) return null;
  const map = html("div", { class: "map" });
  Graph.load(about).then((graph) => {
    const colouring = new Colouring(graph, colourChoices(graph)[0][0]);
    const inner = graph.where((node) => !graph.is(node, "edge") && !graph.is(node, "dead"));
    const band = (side, text) => {
      const [canvas, nodes] = [html("canvas"), inner.filter((node) => graph.sideOf(node) === side)];
      new Strip(canvas, side, (node) => location.assign(graph.link(node))).show({ graph, colouring, nodes });
      return nodes.length > 0 && [html("span", { class: "direction" }, text), canvas];
    };
    fill(map, band("forward", about.backward ? "forward →" : "nodes →"), band("backward", "← backward"), html("div", { class: "keys" }, legend(graph, colouring, inner)));
  }).catch(fail);
  return html("div", { class: "card glance" }, html("h3", {}, html("a", { href: link({ graph: about.slug }) }, graphTitle(about))), map);
}

function graphTitle(about) {
  return present([about.id, about.compile && `compile ${about.compile}`, report.manyRanks && about.on, plural(about.nodes, "node")]).join(" · ");
}

function findingCard([group, finding]) {
  const homes = report.graphs.flatMap((about) => about.findings.filter(([own]) => own === group).map(([, count]) => [about, count]));
  const button = ([about, count]) =>
    html("a", { href: link({ graph: about.slug, finding: group }) },
      `Show ${plural(count, "node")} in ${about.id}${report.manyRanks ? ` (${about.on})` : ""} →`);
  const rows = [["what", finding.message], ["pass", finding.pass], ["in", finding.modules], ["on", finding.ranks],
    ["help", prose(finding.remedy)], ["why", html("details", {}, html("summary", {}, "How PyTorch comes to do this"), prose(finding.why))]];
  return html("article", { class: `card finding ${finding.severity}` },
    html("header", {},
      badge(finding.severity, finding.severity), html("h3", {}, finding.title),
      html("span", { class: "mono soft" }, `${finding.rule} · ${plural(finding.count, "node")}`)),
    finding.where && sourceBlock(finding.where, finding.text ? [{ line: finding.line, text: finding.text, tone: finding.severity }] : []),
    html("dl", {}, rows.map(([name, text]) => text && [html("dt", {}, name), html("dd", {}, text)])),
    homes.length > 0 && html("div", { class: "buttons" }, fewThenAll(homes, 6, button)));
}

function graphLink(about) {
  const flagged = (severity) => problemsIn(about, severity) > 0 && badge(severity, `${number(problemsIn(about, severity))} with ${severity}s`);
  return html("div", { class: "graph-link" },
    html("a", { href: link({ graph: about.slug }) }, about.id),
    html("span", { class: "soft" }, ` ${plural(about.nodes, "node")}${report.manyRanks ? `, ${about.on}` : ""} `),
    ["error", "warning"].map(flagged));
}

function cacheState({ hits, misses }) {
  const name = (cache) => CACHE_NAMES[cache] ?? cache;
  const states = [...hits.map((cache) => badge("warning", `${name(cache)} hit`)),
    ...misses.map(([cache, reason]) => badge("", `${name(cache)} ${reason || "miss"}`))];
  return states.length ? states : html("span", { class: "soft" }, "no hit");
}

/** In the order in which they were made, which is that of the numbers in their ids. */
function graphsOf(ranks, id) {
  const own = report.graphs.filter((about) => about.compile === id && about.ranks.some((rank) => ranks.includes(rank)));
  return own.sort((a, b) => naturally(a.id.split("-").at(-1), b.id.split("-").at(-1)));
}

function compileTable({ ranks, title, rows, verdicts }) {
  const row = (compile) => html("tr", {},
    html("td", { class: "mono" }, compile.id ?? "–"),
    html("td", { class: "function" },
      compile.title, html("div", { class: "mono soft" }, compile.where),
      compile.error && html("div", { class: "failed" }, `failed: ${compile.error}`)),
    html("td", { class: "time" }, compile.seconds !== null ? `${compile.seconds.toFixed(1)} s` : compile.started && "never finished"),
    html("td", {}, compile.id && cacheState(compile)),
    html("td", {}, fewThenAll(graphsOf(ranks, compile.id), 8, graphLink)));
  const tally = Object.entries(verdicts).sort(([, a], [, b]) => b - a).map(([name, count]) => `${number(count)} ${name}`);
  return html("div", { class: "card compiles" },
    report.manyRanks && html("h3", {}, title),
    html("table", {},
      html("thead", {}, html("tr", {}, ["compile", "function", "time", "cache", "graphs"].map((name) => html("th", {}, name)))),
      html("tbody", {}, fewThenAll(rows, 6, row, (button) => html("tr", {}, html("td", { colspan: 5 }, button))))),
    tally.length > 0 && html("p", { class: "soft" }, `Copy step: ${tally.join(", ")}`));
}

/** In an excerpt, a graph can be there without the lines about its compile. */
function strayGraphs() {
  const listed = new Set(report.compiles.flatMap(({ rows }) => rows.map(({ id }) => id)));
  const stray = report.graphs.filter((about) => !listed.has(about.compile));
  return stray.length > 0 && html("div", { class: "card" }, fewThenAll(stray, 25, graphLink));
}
