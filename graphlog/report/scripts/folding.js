// Cuts module paths at a depth, to colour or fold by them.

/** `layers.3.attn` is two steps: an index stays with its list. */
const moduleSteps = (module) => (module ? module.split(/\.(?!\d+(?:\.|$))/) : []);
const moduleAt = (module, depth) => moduleSteps(module).slice(0, depth).join(".");

/** The depths that each tell more modules apart than the one before, as {depth, count}. */
function moduleDepths(sites) {
  const modules = [...new Set(sites.map((site) => site.module))].filter(Boolean).map(moduleSteps);
  const deepest = modules.reduce((most, steps) => Math.max(most, steps.length), 0);
  const depths = [];
  for (let depth = 1; depth <= deepest; depth++) {
    const count = new Set(modules.map((steps) => steps.slice(0, depth).join("."))).size;
    if (count > (depths.at(-1)?.count ?? 1) || (depth === deepest && !depths.length)) depths.push({ depth, count });
  }
  return depths;
}

/** Groups nodes by the module that they belong to, so that one which lost its module still sits with its own. */
function foldsOf(graph, nodes, depth) {
  const names = graph.sites.map((site) => moduleAt(site.module, depth));
  const folds = new Map();
  for (const node of nodes) {
    const module = names[graph.home(node)];
    if (!folds.has(module)) folds.set(module, { module, nodes: [] });
    folds.get(module).nodes.push(node);
  }
  return [...folds.values()];
}
