// How many nodes carry each label, from stage to stage of a compile.

function coverageCard({ key, title, stages }) {
  const values = [...new Set(stages.flatMap((stage) => stage.values.map(([value]) => value)))].sort(naturally);
  const colour = (value) => colourOf(values.indexOf(value));
  const stageRow = ({ name, total, values: counts }) => {
    const labelled = counts.reduce((sum, [, count]) => sum + count, 0);
    const parts = [...counts].sort(([a], [b]) => naturally(a, b))
      .map(([value, count]) => [colour(value), count, `${key}=${value}: ${number(count)}`]);
    const share = total ? `${Math.floor((100 * labelled) / total)}%` : "";
    return html("div", { class: "stage" },
      html("span", { title: name }, name),
      bar([...parts, [colourOf(NO_VALUE), total - labelled, `no ${key}: ${number(total - labelled)}`]]),
      html("span", {}, html("span", { class: "soft" }, `${number(labelled)} of ${number(total)} · `), html("strong", {}, share)));
  };
  const entry = (paint, text) => html("span", { class: "key" }, swatch(paint), html("span", { class: "what" }, text));
  return html("article", { class: "card coverage" },
    html("h3", {}, `label ${key} `, html("span", { class: "badge" }, title)),
    html("div", { class: "keys" },
      values.slice(0, LEGEND_VALUES).map((value) => entry(colour(value), `${key}=${value}`)),
      values.length > LEGEND_VALUES && html("span", { class: "key soft" }, `and ${number(values.length - LEGEND_VALUES)} more`),
      entry(colourOf(NO_VALUE), `no ${key}`)),
    stages.map(stageRow));
}
