// Which nodes a search means. Every word must match; a number is a seq_nr, and FILE:LINE that very line.

function searchTest(graph, query) {
  const tests = query.toLowerCase().split(/\s+/).filter(Boolean).map((word) => wordTest(graph, word.replace(/^%/, "")));
  return (node) => tests.every((test) => test(node));
}

function wordTest(graph, word) {
  const seq = /^(?:seq_nr=)?(-?\d+)$/.exec(word);
  if (seq) return (node) => graph.seq[node] === Number(seq[1]);

  // `layers.1` must not find layers.12, nor `stage=1` find stage=10.
  const endsInIndex = /[.:=]\d+$/.test(word);
  const holds = (text) => {
    const pieces = text.toLowerCase().split(word).slice(1);
    return pieces.some((after) => !(endsInIndex && /^\d/.test(after)));
  };
  const targets = graph.targets.map(holds);
  const labels = graph.labelTexts.map((text) => holds(text) || holds(text.replaceAll('"', "")));
  const sites = graph.sites.map(({ module, where }) => holds(`${module} ${graph.classes.get(module) ?? ""} ${where}`));
  const rules = report.findings.map((finding) => holds(finding.rule));
  const subgraphs = graph.subgraphs.map(({ path }) => holds(path));
  return (node) =>
    targets[graph.target[node]] || labels[graph.labels[node]] || sites[graph.site[node]] ||
    sites[graph.ownerSite[node]] || rules[graph.finding[node]] || subgraphs[graph.graph[node]] ||
    graph.name[node].toLowerCase().includes(word);
}
