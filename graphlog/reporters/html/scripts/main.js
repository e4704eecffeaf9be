// Shows the page that the address names.

/** `tab` is the entry of the top bar to mark. */
function showPage(id, tab) {
  for (const page of document.querySelectorAll("main")) page.hidden = page.id !== id;
  for (const each of document.querySelectorAll("#top nav a"))
    each.ariaCurrent = each.id === `to-${tab}` ? "page" : null;
  if (tab) byId(id).focus({ preventScroll: true }); // so that the keyboard scrolls it
}

function showOverview(place) {
  if (!byId("overview").childElementCount) fill(byId("overview"), overview());
  showPage("overview", "overview");
  setAddress(place);
  const wanted = place.graph ? `graph ${place.graph}` : place.view && `view of ${place.view}`;
  showBanner(wanted ? `This report has no ${wanted}.` : "");
}

function showCosts(costs, place) {
  const module = costs.find(place.module ?? "");
  fill(
    byId("costs"),
    costPage(
      costs,
      module ?? costs.root,
      costs.columns.find((column) => column === place.column)
    )
  );
  showPage("costs", costs.name);
  if (byId("costs").dataset.module !== (module?.path ?? "")) byId("costs").scrollTop = 0;
  byId("costs").scrollTop = rememberedScroll("costs") ?? byId("costs").scrollTop;
  byId("costs").dataset.module = module?.path ?? "";
  setAddress(place);
  showBanner(module ? "" : `This report has no ${costs.name} for the module ${place.module}.`);
}

let latestRoute = 0;

async function route() {
  takeThemeFromAddress();
  const [place, turn] = [linkedPlace(), ++latestRoute];
  const aboutGraph = report.graphs.find(({ slug }) => slug === place.graph);
  const aboutCosts = report.costs.find(({ name }) => name === place.view);
  const [graph, costs] = await Promise.all([
    aboutGraph && Graph.load(aboutGraph),
    aboutCosts && Costs.load(aboutCosts)
  ]);
  if (turn !== latestRoute) return; // the reader has moved on meanwhile
  byId("graph-picker").value = aboutGraph?.slug ?? "";
  if (graph) {
    showPage("explorer");
    explorer.open(graph, place);
  } else if (costs) showCosts(costs, place);
  else showOverview(place);
}

for (const { name } of report.costs) byId(`to-${name}`).hidden = false;
document.title = `graphlog: ${report.conclusion}`;
furnish(byId("verdict"), { class: report.tone, title: report.conclusion }, [report.conclusion]);
byId("verdict").classList.toggle("incomplete", report.isIncomplete);
byId("costs").addEventListener("scroll", ({ target }) => rememberScroll("costs", target));
fill(
  byId("graph-picker"),
  html(
    "option",
    { value: "", hidden: "" },
    report.graphs.length ? `Open a graph (${number(report.graphs.length)})` : "No graph"
  ),
  options(report.graphs.map((about) => [about.slug, graphTitle(about)]))
);
byId("graph-picker").addEventListener("input", ({ target }) =>
  location.assign(link({ graph: target.value }))
);
for (const select of document.querySelectorAll("select")) {
  select.addEventListener(
    "pointerenter",
    () => (select.title = select.selectedOptions[0]?.text ?? "")
  ); // it may be cut
}
addEventListener("hashchange", () => route().catch(fail));
// Errors come first, and otherwise the step.
if (!location.hash && !history.state && report.step && report.tone !== "error")
  setAddress({ view: "time" });
await route().catch(fail);
