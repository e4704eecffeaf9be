// Shows the page that the address names.

async function route() {
  const [address, place] = [location.hash, linkedPlace()];
  const about = report.graphs.find(({ slug }) => slug === place.graph);
  const graph = about && (await Graph.load(about));
  if (address !== location.hash) return;
  byId("overview").hidden = Boolean(graph);
  byId("explorer").hidden = !graph;
  byId("graph-picker").value = about?.slug ?? "";
  if (graph) byId("to-overview").removeAttribute("aria-current");
  else byId("to-overview").setAttribute("aria-current", "page");
  if (!graph && !byId("overview").childElementCount) fill(byId("overview"), overview());
  const isThere = graph ? explorer.open(graph, place) : !place.graph;
  byId("failure").hidden = isThere;
  byId("failure").textContent = `This report has no ${graph ? `node ${place.node} in ` : "graph "}${place.graph}.`;
}

document.title = `graphlog: ${report.conclusion}`;
fill(byId("verdict"), report.conclusion).className = verdictTone();
fill(byId("graph-picker"),
  html("option", { value: "", hidden: "" }, report.graphs.length ? `Open a graph (${number(report.graphs.length)})` : "No graph"),
  options(report.graphs.map((about) => [about.slug, graphTitle(about)])));
byId("graph-picker").addEventListener("input", ({ target }) => location.assign(link({ graph: target.value })));
addEventListener("hashchange", () => route().catch(fail));
await route().catch(fail);
