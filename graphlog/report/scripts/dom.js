// Builds elements. Children that are strings become text nodes, so nothing from a log is ever markup.

const byId = (id) => document.getElementById(id);
const number = (n) => n.toLocaleString("en-US");
const plural = (n, noun) => `${number(n)} ${noun}${n === 1 ? "" : "s"}`;
const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

function furnish(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.entries(value).forEach(([key, text]) => element.style.setProperty(key, text));
    else if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== null && value !== undefined) element.setAttribute(name, value);
  }
  return fill(element, children);
}

function fill(element, ...children) {
  element.replaceChildren();
  for (const child of present(children)) element.append(child);
  return element;
}

const html = (tag, attributes = {}, ...children) => furnish(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  furnish(document.createElementNS(byId("links").namespaceURI, tag), attributes, children);

const badge = (tone, text) => html("span", { class: `badge ${tone}` }, text);
const options = (pairs) => pairs.map(([value, text]) => html("option", { value }, text));
const swatch = (colour, isHole = false) =>
  html("span", { class: isHole ? "swatch hole" : "swatch", style: { "--colour": colour } });

/** A rule's text, which marks code with backticks. */
const prose = (text) => text.split("`").map((part, index) => (index % 2 ? html("code", {}, part) : part));

/** `parts` are [colour, amount, tooltip]. */
const bar = (parts) =>
  html("span", { class: "bar" }, parts.map(([colour, amount, title]) =>
    amount ? html("span", { title, style: { "--colour": colour, flex: `${amount} 1 0` } }) : null));

/** The end of a long path says more than its start. */
const tail = (text, limit) => (text.length > limit ? `…${text.slice(1 - limit)}` : text);

/** `lines` are {line, text, tone, tags, gap, href}. */
function sourceBlock(path, lines) {
  return html("div", { class: "source mono" },
    html("div", { class: "path" }, path),
    lines.map(({ line, text, tone, tags, gap, href }) =>
      html(href ? "a" : "div", { href, class: `line ${tone ? `lit ${tone}` : ""} ${gap ? "gap" : ""}` },
        html("span", { class: "number" }, line), html("span", { class: "text" }, text), tags)));
}

/** The first few, and the rest only on request: a run can have thousands of compiles. */
function fewThenAll(items, limit, build, wrap = (button) => button) {
  if (items.length <= limit) return items.map(build);
  const showRest = () => more.replaceWith(fill(new DocumentFragment(), items.slice(limit).map(build)));
  const more = wrap(html("button", { type: "button", onclick: showRest }, `Show ${number(items.length - limit)} more`));
  return [...items.slice(0, limit).map(build), more];
}
