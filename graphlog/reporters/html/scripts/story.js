// A node's story, in which the nodes that it names are links.

const SEVERITIES = ["error", "warning", "note"];
// Labels, paths and operators are matched only to be passed over.
const STORY_WORD = /\{.*?\}|\w+(?:[./:-]+\w+)+|(\w+)/g;

/** `named` has [name, graph id] for each node that the text may name. Returns text and links. */
function withNodeLinks(text, named, explorer, node) {
  const { graph } = explorer;
  const parts = [];
  let done = 0;
  for (const { 1: name, index } of text.matchAll(STORY_WORD)) {
    const ids = named.filter(([other]) => other === name).map(([, id]) => id);
    const id =
      ids.length > 0 && graphMeant(text.slice(index + name.length), ids, graph, node, name);
    const href = id && explorer.linkToName(name, id);
    if (!href) continue;
    parts.push(text.slice(done, index), html("a", { href, title: `${name} in ${id}` }, name));
    done = index + name.length;
  }
  return [...parts, text.slice(done)];
}

/**
 * Nodes of several graphs can share a name. The graph that the text gives wins, and then the
 * story's own.
 */
function graphMeant(textAfter, ids, graph, node, name) {
  const given = /^ in ([\w.-]*\w)/.exec(textAfter)?.[1];
  const ownId = graph.about.ids[graph.graph[node]];
  const isGiven = (id) => id === given || graph.paths[graph.about.ids.indexOf(id)] === given;
  if (given && ids.some(isGiven)) return ids.find(isGiven);
  if (name === graph.name[node]) return undefined;
  return ids.includes(ownId) ? ownId : ids[0];
}

/** `summary` is whose node it is and what is wrong with it, and `history` how that came about. */
function storyOf(explorer, node, [lines, named]) {
  const linked = (text) => withNodeLinks(text, named, explorer, node);
  const owner = explorer.graph.owners(node).nodes[0];
  const line = ([topic, text]) => [
    html("dt", { class: { donor: "donor", "true owner": "owner" }[topic] }, topic),
    html(
      "dd",
      {},
      topic === "true owner" && owner >= 0
        ? html("a", { href: explorer.linkTo(owner) }, text)
        : linked(text)
    )
  ];
  const callout = ([severity, text]) => {
    const [, rule, message] = /^(?:\[(\S+)\] )?(.*)$/s.exec(text);
    return html(
      "p",
      { class: `callout ${severity}` },
      html("strong", {}, rule ? `${severity}[${rule}]` : severity),
      linked(message)
    );
  };
  const isVerdict = ([topic]) => SEVERITIES.includes(topic);
  const summary = ["true owner", "traced in", "has", "allowed"].flatMap((first) =>
    lines.filter(([topic]) => topic === first)
  );
  const list = (chosen) => chosen.length > 0 && html("dl", { class: "story" }, chosen.map(line));
  return {
    summary: [list(summary), lines.filter(isVerdict).map(callout)],
    history: list(
      lines.filter((each) => each[0] !== "code" && !isVerdict(each) && !summary.includes(each))
    )
  };
}
