// Unpacks the data that the page carries.

const unpacked = new Map();

async function unpack(index) {
  const text = atob(byId("data").children[index].textContent);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new Response(
    new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))
  ).json();
}

function blob(index) {
  if (!unpacked.has(index)) unpacked.set(index, unpack(index));
  return unpacked.get(index);
}

/** Shows a message above the page. An empty one takes the last away. */
function showBanner(message) {
  byId("failure").textContent = message;
  byId("failure").hidden = !message;
}

function fail(error) {
  showBanner(`This report cannot be shown: the file is damaged or the browser too old (${error}).`);
  throw error;
}

if (!byId("end")) {
  byId("damaged").classList.add("confirmed");
  throw new Error("The file is cut short.");
}
byId("damaged").remove();

const report = await blob(byId("data").children.length - 1).catch(fail);
const isProblem = (group) => group >= 0 && report.findings[group].severity !== "note";

/**
 * The drawn graph that holds the graph `id` of the log. `origin` has the rank, and may have the
 * process id.
 */
function drawnGraph(id, origin) {
  const drawn = report.graphs.filter(
    (about) => about.ids.includes(id) && about.ranks.includes(origin.rank)
  );
  return drawn.find((about) => about.pid === origin.pid) ?? drawn[0];
}
