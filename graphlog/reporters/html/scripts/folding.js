// Cuts module paths at a depth, to colour or fold by them.

/** `layers.3.attn` is two steps: an index stays with its list. */
const moduleSteps = (module) => (module ? module.split(/\.(?!\d+(?:\.|$))/) : []);
const moduleAt = (module, depth) => moduleSteps(module).slice(0, depth).join(".");

/** The depths that each separate more modules than the one before, as {depth, count}. */
function moduleDepths(sites) {
  const modules = [...new Set(sites.map((site) => site.module))].filter(Boolean).map(moduleSteps);
  const deepest = modules.reduce((most, steps) => Math.max(most, steps.length), 0);
  const depths = [];
  for (let depth = 1; depth <= deepest; depth++) {
    const count = new Set(modules.map((steps) => steps.slice(0, depth).join("."))).size;
    if (count > (depths.at(-1)?.count ?? 1) || (depth === deepest && !depths.length))
      depths.push({ depth, count });
  }
  return depths;
}

/**
 * Groups both sides' nodes by the module that they belong to, so that one which lost its module
 * still sits with its own.
 * Returns {module, forward, backward} for each module, in the order of the forward.
 */
function foldsOf(graph, nodesBySide, depth) {
  const names = graph.sites.map((site) => moduleAt(site.module, depth));
  const folds = new Map();
  for (const side of SIDES) {
    for (const node of nodesBySide[side]) {
      const module = names[graph.home[node]];
      if (!folds.has(module)) folds.set(module, { module, forward: [], backward: [] });
      folds.get(module)[side].push(node);
    }
  }
  return [...folds.values()];
}

const BLANK = { nodes: [] };

/**
 * One side's rows. Blank rows make an open fold as long as on the other side, so that each module
 * stays level.
 */
function foldedRows(folds, side, openFolds) {
  return folds.flatMap((fold) => {
    const heading = { module: fold.module, nodes: fold[side] };
    if (!openFolds.has(fold.module)) return [heading];
    const blanks = Math.max(fold.forward.length, fold.backward.length) - fold[side].length;
    return [heading, ...fold[side], ...Array(blanks).fill(BLANK)];
  });
}
