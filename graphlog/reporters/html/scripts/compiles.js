// The table of compiles, with links to their graphs.

const CACHE_NAMES = { aot_autograd: "AOTAutograd", fx_graph: "FX graph" };

function problemsIn(about, severity) {
  return about.findings.reduce(
    (sum, [group, count]) => sum + (report.findings[group].severity === severity ? count : 0),
    0
  );
}

const graphName = (about) => (about.path ? `${about.id} (${about.path})` : about.id);

function graphTitle(about) {
  return present([
    graphName(about),
    about.compile && `compile ${about.compile}`,
    report.manyRanks && about.on
  ]).join(" · ");
}

function graphLink(about) {
  const flagged = (severity) =>
    problemsIn(about, severity) > 0 &&
    badge(severity, `${number(problemsIn(about, severity))} with ${severity}s`);
  return html(
    "div",
    { class: "graph-link" },
    html("a", { href: link({ graph: about.slug }) }, graphName(about)),
    html(
      "span",
      { class: "soft" },
      `${plural(about.nodes, "node")}${report.manyRanks ? `, ${about.on}` : ""}`
    ),
    ["error", "warning"].map(flagged)
  );
}

function cacheState({ hits, misses }) {
  const name = (cache) => CACHE_NAMES[cache] ?? cache;
  const states = [
    ...hits.map((cache) => badge("warning", `${name(cache)} hit`)),
    ...misses.map(([cache, reason]) => badge("", `${name(cache)} ${reason || "miss"}`))
  ];
  return states.length ? states : html("span", { class: "soft" }, "no hit");
}

/** In the order in which they were made, which is that of the numbers in their ids. */
function graphsOf(ranks, id) {
  const own = report.graphs.filter(
    (about) => about.compile === id && about.ranks.some((rank) => ranks.includes(rank))
  );
  return own.sort((a, b) => naturally(a.id.split("-").at(-1), b.id.split("-").at(-1)));
}

function compileTable({ ranks, title, rows, verdicts }) {
  const row = (compile) =>
    html(
      "tr",
      {},
      html("td", { class: "mono id" }, compile.id ?? "–"),
      html(
        "td",
        { class: "function" },
        compile.title,
        html("div", { class: "mono soft" }, compile.where),
        compile.fallback && html("div", { class: "eager" }, `ran eagerly: ${compile.fallback}`),
        compile.error &&
          !compile.fallback &&
          html("div", { class: "failed" }, `failed: ${compile.error}`)
      ),
      html(
        "td",
        { class: "time" },
        compile.seconds !== null
          ? `${compile.seconds.toFixed(1)} s`
          : compile.started && "never finished"
      ),
      html("td", { class: "cache" }, compile.id && cacheState(compile)),
      html("td", { class: "graphs" }, fewThenAll(graphsOf(ranks, compile.id), 8, graphLink))
    );
  const tally = Object.entries(verdicts)
    .sort(([, a], [, b]) => b - a)
    .map(([name, count]) => `${number(count)} ${name}`);
  return html(
    "div",
    { class: "card compiles" },
    report.manyRanks && html("h3", {}, title),
    html(
      "table",
      {},
      tableHead(["compile", "function", "time", "cache", "graphs"]),
      html(
        "tbody",
        {},
        fewThenAll(rows, 6, row, (button) => html("tr", {}, html("td", { colspan: 5 }, button)))
      )
    ),
    tally.length > 0 && html("p", { class: "soft" }, `Copy step: ${tally.join(", ")}`)
  );
}

/** In an excerpt, a graph can be there without the lines about its compile. */
function strayGraphs() {
  const listed = new Set(report.compiles.flatMap(({ rows }) => rows.map(({ id }) => id)));
  const stray = report.graphs.filter((about) => !listed.has(about.compile));
  return stray.length > 0 && html("div", { class: "card" }, fewThenAll(stray, 25, graphLink));
}
