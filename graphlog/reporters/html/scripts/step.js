// One step of each rank from start to end, above the tree of time by module.

const PART_COLOURS = {
  forward: "var(--c0)",
  backward: "var(--c1)",
  recompute: "var(--c2)",
  optimizer: "var(--c3)",
  communication: "var(--c4)",
  guards: "var(--c5)",
  "data loader": "var(--c6)",
  outside: "var(--faint)",
  idle: "var(--line)"
};

const sentences = (texts) => texts.map((text) => html("p", { class: "sentence" }, text));

/** `colours` are [name, colour]. */
const colourKeys = (colours) =>
  html(
    "div",
    { class: "keys" },
    colours.map(([name, colour]) => html("span", { class: "key" }, swatch(colour), name))
  );

function stepView(step, costs) {
  return [
    sentences(step.sentences.slice(1)),
    courses(step.ranks),
    step.timeline.length > 0 && timelineTable(step.timeline),
    new TreeTable(step.tree, (name) => costs.linkIfKnown(name)).element,
    notices(step.interruptions, "remarks")
  ];
}

/** All ranks are drawn to one scale. */
function courses(ranks) {
  const lengthOf = ({ course }) => course.at(-1)?.[1] ?? 0;
  const longest = Math.max(...ranks.map(lengthOf));
  const part = ([start, end, name]) =>
    html("span", {
      title: `${name}, about ${duration(end - start)}`,
      "data-part": name,
      style: { width: `${(100 * (end - start)) / longest}%`, background: PART_COLOURS[name] }
    });
  const row = (each) =>
    html(
      "div",
      { class: "course" },
      html("span", { class: "soft" }, ranks.length > 1 ? `rank ${each.rank}` : "one step"),
      html("div", { class: "parts" }, each.course.map(part)),
      html("span", { class: "figure" }, duration(lengthOf(each)))
    );
  const used = new Set(ranks.flatMap(({ course }) => course.map(([, , name]) => name)));
  const keys = colourKeys(Object.entries(PART_COLOURS).filter(([name]) => used.has(name)));
  return html("div", { class: "card courses" }, fewThenAll(ranks, 16, row), keys);
}

function timelineTable([heading, ...rows]) {
  const row = ([name, ...figures]) =>
    html(
      "tr",
      {},
      html("td", { class: "indented" }, name),
      figures.map((text) => html("td", { class: "figure" }, text))
    );
  const columns = heading.map((text) => [text]);
  return sortedTable("timeline", columns, rows, row);
}
