// Which nodes a search means. Every word must match; a number is a seq_nr, and FILE:LINE that very
// line.

/**
 * Takes text as graphlog prints it too, such as `{stage=1, kind="a b"} in layers.0 (Block) at
 * model.py:41`.
 */
function searchWords(query) {
  const [, before, labels = "", after = ""] = /^(.*?)(?:\{(.*)\}(.*))?$/s.exec(query);
  const words = `${before} ${after}`
    .split(/\s+/)
    .map((word) => word.replace(/^[%(`]+|[),`]+$/g, ""));
  const all = [
    ...labels.split(/, (?=[^\s=]+=)/).map((label) => label.trim().replace(/…$/, "")),
    ...words
  ].filter(Boolean);
  return all.length > 1 ? all.filter((word) => !["in", "at", "="].includes(word)) : all;
}

function searchTest(graph, query) {
  const tests = searchWords(query).map((word) => wordTest(graph, word));
  return (node) => tests.every((test) => test(node));
}

/**
 * `layers.1` must not find layers.12, nor `stage=1` find stage=10. `layers.*` finds every layer.
 */
function wordPattern(word) {
  const literal = word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&").replaceAll("\\.\\*", "\\.\\d+");
  return new RegExp(literal + (/[.:=]\d+$/.test(word) ? "(?!\\d)" : ""), "i");
}

function wordTest(graph, word) {
  const seq = /^(?:seq_nr=)?(-?\d+)$/.exec(word);
  if (seq) return (node) => graph.seq[node] === Number(seq[1]);

  const pattern = wordPattern(word);
  const holds = (text) => pattern.test(text);
  const [targets, paths] = [graph.targets.map(holds), graph.paths.map(holds)];
  // Kernels and autograd nodes are named after ops, so `add` would find all that shares a kernel
  // with an addition.
  const words = targets.includes(true) ? [] : graph.wordLists.map(holds);
  const labels = graph.labelTexts.map((text) => holds(text) || holds(text.replaceAll('"', "")));
  const sites = graph.sites.map(({ module, where, file, line }) =>
    holds(`${module} ${graph.classes.get(module) ?? ""} ${file && `${where} ${file}:${line}`}`)
  );
  const findings = report.findings.map((finding) =>
    holds(`${finding.rule} ${finding.where} ${finding.pass ?? ""}`)
  );
  return (node) =>
    targets[graph.target[node]] ||
    words[graph.words[node]] ||
    paths[graph.graph[node]] ||
    findings[graph.finding[node]] ||
    labels[graph.labels[node]] ||
    labels[graph.ownerLabels[node]] ||
    sites[graph.site[node]] ||
    sites[graph.ownerSite[node]] ||
    sites[graph.home[node]] ||
    holds(graph.name[node]);
}
