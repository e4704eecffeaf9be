// The curves between the two lists: faint from each backward node to its donor, strong for the
// selection's ties.

function drawLinks({ graph, colouring, selected, ties, lists: { forward, backward } }) {
  const gutter = byId("links");
  const { top, width } = gutter.getBoundingClientRect();
  const shift = forward.scroller.getBoundingClientRect().top - top;
  const curve = (from, to, attributes) => {
    const [left, right] = [forward.offsetOf(from) + shift, backward.offsetOf(to) + shift];
    return svg("path", {
      d: `M0 ${left}C${width / 2} ${left} ${width / 2} ${right} ${width} ${right}`,
      ...attributes
    });
  };
  const faint = backward
    .nodesInView()
    .filter((node) => forward.inView(graph.donor[node]))
    .map((node) =>
      curve(graph.donor[node], node, {
        style: { "--colour": colouring.colour(colouring.kind[node]) }
      })
    );
  const strong = [...ties].map(([node, [kind]]) => {
    const [from, to] = graph.is(selected, "backward") ? [node, selected] : [selected, node];
    return (
      forward.inView(from) &&
      backward.inView(to) &&
      curve(from, to, { class: `strong ${TIE_TONES[kind]}` })
    );
  });
  fill(gutter, faint, strong);
}
