// A card for each group of findings. The source line and the fix come first, since they are what
// the reader acts on.

function findingCards() {
  const findings = [...report.findings.entries()];
  const notes = findings.filter(([group]) => !isProblem(group));
  const errors = findings.filter(([, finding]) => finding.severity === "error").length;
  return [
    fewThenAll(
      findings.filter(([group]) => isProblem(group)),
      Math.min(Math.max(errors, 3), 20),
      findingCard
    ),
    notes.length > 0 &&
      html(
        "details",
        { class: "notes" },
        html("summary", {}, `${plural(notes.length, "note")} on what needs no action`),
        fewThenAll(notes, 20, findingCard)
      )
  ];
}

function findingCard([group, finding]) {
  const homes = report.graphs.flatMap((about) =>
    about.findings.filter(([own]) => own === group).map(([, count]) => [about, count])
  );
  const button = ([about, count]) =>
    html(
      "a",
      { href: link({ graph: about.slug, show: group, first: 1 }) },
      `Show ${plural(count, "node")} in ${about.id}${report.manyRanks ? ` (${about.on})` : ""} →`
    );
  const rows = [
    ["fix", prose(finding.remedy)],
    ["what", finding.message],
    ["pass", finding.pass],
    ["in", finding.modules],
    ["on", finding.ranks],
    [
      "why",
      html("details", {}, html("summary", {}, "How PyTorch comes to do this"), prose(finding.why))
    ]
  ];
  return html(
    "article",
    { class: `card finding ${finding.severity}` },
    html(
      "header",
      {},
      badge(finding.severity, finding.severity),
      html("h3", {}, finding.title),
      html("span", { class: "mono soft" }, `${finding.rule} · ${plural(finding.count, "node")}`)
    ),
    finding.where &&
      sourceBlock(
        finding.where,
        finding.text ? [{ line: finding.line, text: finding.text, tone: finding.severity }] : []
      ),
    html(
      "dl",
      {},
      rows.map(([name, text]) => text && [html("dt", {}, name), html("dd", { class: name }, text)])
    ),
    homes.length > 0 && html("div", { class: "buttons" }, fewThenAll(homes, 6, button))
  );
}
