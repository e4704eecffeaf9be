// The page of time or of memory: the icicles of one module, its submodules, and its kernels or
// tensors.

const costGaps = ({ gaps }) =>
  notices(
    gaps.map((gap) => [html("strong", {}, "Not exact: "), prose(gap)]),
    "unseen"
  );

const headlineOf = ({ name, headline }) =>
  (name === "memory" && report.peak?.sentences[0]) || capitalised(headline);

/** What comes above the icicles, as long as no module has been chosen. */
function wholeStep(costs) {
  if (costs.name === "time")
    return [stepView(report.step, costs), html("h2", {}, `Kernels by module ${costs.caption}`)];
  return report.peak && [peakView(report.peak, costs), html("h2", {}, capitalised(costs.headline))];
}

/** Without a link where `--max-nodes` has left the node's graph out. */
function nodeName(costs, node) {
  const href = costs.linkToNode(node);
  const title = `${node.join(": ")}${href ? "" : ", in a graph that is not drawn"}`;
  return html(href ? "a" : "span", { href, title }, node[1]);
}

function costPage(costs, module, column) {
  const extras = costs.extras.map(([name, value]) => `${costs.unit(value)} is ${name}`);
  const leaves = costs.leavesWithin(module).filter((leaf) => !column || leaf.column === column);
  return [
    html("h1", {}, headlineOf(costs)),
    costGaps(costs),
    !module.parent && wholeStep(costs),
    notices(
      [extras.length > 0 && `not drawn below: ${extras.join(", and ")}`, ...costs.notes]
        .filter(Boolean)
        .map(prose),
      "remarks"
    ),
    breadcrumbs(costs, module, column),
    html("div", { class: "card" }, icicles(costs, module, 6)),
    html(
      "div",
      { class: "leaves-heading" },
      html("h2", {}, `${capitalised(costs.leaf)}s in ${module.path || "all modules"}`),
      columnChoice(costs, module, column)
    ),
    leafTable(
      costs,
      leaves.sort((a, b) => b.value - a.value)
    ),
    module.children.length > 0 && [
      html("h2", {}, "Submodules"),
      submoduleTable(costs, module, column)
    ]
  ];
}

function breadcrumbs(costs, module, column) {
  const path = [];
  for (let each = module; each; each = each.parent) path.unshift(each);
  const crumb = (each) =>
    each === module
      ? html("strong", {}, each.name)
      : [html("a", { href: costs.link(each.path, each.parent && column) }, each.name), " › "];
  return html(
    "nav",
    { class: "breadcrumbs", "aria-label": "Modules" },
    path.map(crumb),
    module.moduleClass && html("span", { class: "soft" }, ` (${module.moduleClass})`),
    !module.parent && html("span", { class: "soft" }, " · click a module to zoom in")
  );
}

function columnChoice(costs, module, column) {
  const choice = (each) =>
    html(
      "a",
      { href: costs.link(module.path, each), "aria-current": each === column },
      each ?? "all"
    );
  return (
    costs.columns.length > 1 &&
    html("div", { class: "choices" }, [undefined, ...costs.columns].map(choice))
  );
}

function leafTable(costs, leaves) {
  const named = (node) => nodeName(costs, node);
  const row = (leaf) =>
    html(
      "tr",
      {},
      html(
        "td",
        { class: "figure" },
        html("strong", {}, costs.unit(leaf.value)),
        html("div", { class: "soft" }, leaf.column)
      ),
      html(
        "td",
        {},
        html("div", { class: "mono" }, leaf.name),
        html("div", { class: "soft" }, leaf.detail)
      ),
      html(
        "td",
        {},
        html("a", { href: costs.link(leaf.module) }, leaf.module),
        " ",
        html("span", { class: "soft" }, leaf.where),
        html("div", { class: "mono code" }, leaf.code)
      ),
      html("td", { class: "mono nodes" }, html("div", {}, fewThenAll(leaf.nodes, 4, named)))
    );
  const columns = [
    [costs.name, ({ value }) => value],
    [costs.leaf, ({ name }) => name],
    ["owner", ({ module }) => module],
    ["nodes"]
  ];
  return sortedTable("leaves", columns, leaves, row);
}

function submoduleTable(costs, module, column) {
  const weight = (each) =>
    column ? each.values[column] : Object.values(each.values).reduce((a, b) => a + b);
  const row = (child) =>
    html(
      "tr",
      {},
      html(
        "td",
        {},
        html("a", { href: costs.link(child.path, column) }, child.path),
        " ",
        html("span", { class: "soft" }, child.moduleClass)
      ),
      costs.columns.map((each) =>
        html("td", { class: "figure" }, child.values[each] ? costs.unit(child.values[each]) : "–")
      )
    );
  return sortedTable(
    "submodules",
    [["module", ({ path }) => path], ...costs.columns.map((c) => [c, ({ values }) => values[c]])],
    [...module.children].sort((a, b) => weight(b) - weight(a)),
    row
  );
}

/** For the overview. */
function costCard(about) {
  const picture = html("div");
  Costs.load(about)
    .then((costs) => fill(picture, icicles(costs, costs.root, 3)))
    .catch(fail);
  return html(
    "div",
    { class: "card cost" },
    html("h3", {}, html("a", { href: link({ view: about.name }) }, `${headlineOf(about)} →`)),
    costGaps(about),
    picture
  );
}

/** For the panel: the kernels or tensors that a node has a part in. */
function nodeCosts(graph, node) {
  return graph.costs.flatMap(({ costs, shares }) =>
    [...(shares.get(node)?.leaves ?? [])].map((leaf) =>
      html(
        "p",
        { class: "cost" },
        html(
          "a",
          { href: costs.link(leaf.module, leaf.column) },
          `${costs.unit(leaf.value)} ${leaf.column} ${costs.caption}`.trim()
        ),
        " ",
        html("span", { class: "mono" }, leaf.name),
        " ",
        html("span", { class: "soft" }, leaf.detail),
        leaf.nodes.length > 1 &&
          html("span", { class: "soft" }, `, for ${plural(leaf.nodes.length, "node")} together`)
      )
    )
  );
}
