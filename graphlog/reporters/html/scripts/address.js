// The address holds all that the reader has chosen, so that Back, a reload and a shared link show
// the same thing.

/**
 * A place has `graph`, `subgraph` and `node`, and the settings that view.js lists. Empty ones are
 * left out.
 */
function link(place) {
  const given = Object.entries(place).filter(
    ([, value]) => value !== "" && value !== undefined && value !== null
  );
  return `#${new URLSearchParams(given)}`;
}

const linkedPlace = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

/** Rewrites the address without adding a step to the history. The theme is added to it. */
function setAddress(place) {
  const address = new URL(link({ ...place, theme: chosenTheme }), location.href);
  history.replaceState(
    history.state ?? { visited: true, visit: Math.random() },
    "",
    address.href.replace(/#$/, "")
  );
}

const scrollPositions = new Map(); // by the entry of the history and the name of what scrolls

function rememberScroll(name, element) {
  if (history.state) scrollPositions.set(`${history.state.visit} ${name}`, element.scrollTop);
}

const rememberedScroll = (name) => scrollPositions.get(`${history.state?.visit} ${name}`);

/** A link to a node of any graph of the log, or undefined if that graph is not drawn. */
function nodeLink(name, id, origin, settings = {}) {
  const about = drawnGraph(id, origin);
  return (
    about &&
    link({ graph: about.slug, subgraph: id === about.id ? "" : id, node: name, ...settings })
  );
}
