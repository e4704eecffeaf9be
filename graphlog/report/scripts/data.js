// Unpacks the data that the page carries, and turns places in it into links and back.

const blobElements = byId("data").children;
const unpacked = new Map();

function blob(index) {
  if (!unpacked.has(index)) {
    const text = atob(blobElements[index].textContent);
    const bytes = new Uint8Array(text.length);
    for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
    const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
    unpacked.set(index, new Response(stream).json());
  }
  return unpacked.get(index);
}

function fail(error) {
  byId("failure").textContent = `This report cannot be shown: the file is damaged or the browser too old (${error}).`;
  byId("failure").hidden = false;
  throw error;
}

const report = await blob(blobElements.length - 1).catch(fail);

/** `place` has `graph`, and may have `node`, `subgraph`, `finding` and `q`. */
function link(place) {
  const given = Object.entries(place).filter(([, value]) => value !== "" && value !== undefined);
  return `#${new URLSearchParams(given)}`;
}

const linkedPlace = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const isProblem = (group) => group >= 0 && report.findings[group].severity !== "note";
