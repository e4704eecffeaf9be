// Builds elements. Children that are strings become text nodes, so nothing from a log is ever
// markup.

const byId = (id) => document.getElementById(id);
const number = (n) => n.toLocaleString("en-US");
const plural = (n, noun) => `${number(n)} ${noun}${n === 1 ? "" : "s"}`;
const capitalised = (text) => text[0].toUpperCase() + text.slice(1);
const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

function furnish(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style")
      Object.entries(value).forEach(([key, text]) => element.style.setProperty(key, text));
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

const html = (tag, attributes = {}, ...children) =>
  furnish(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  furnish(document.createElementNS(byId("links").namespaceURI, tag), attributes, children);

const badge = (tone, text) => html("span", { class: `badge ${tone}` }, text);
const options = (pairs) => pairs.map(([value, text]) => html("option", { value }, text));
const tableHead = (names) =>
  html(
    "thead",
    {},
    html(
      "tr",
      {},
      names.map((name) => html("th", {}, name))
    )
  );
const swatch = (colour, isHole = false) =>
  html("span", { class: isHole ? "swatch hole" : "swatch", style: { "--colour": colour } });

/** A rule's text, which marks code with backticks. */
const prose = (text) =>
  text.split("`").map((part, index) => (index % 2 ? html("code", {}, part) : part));

/** `parts` are [colour, amount, tooltip]. */
const bar = (parts) =>
  html(
    "span",
    { class: "bar" },
    parts.map(([colour, amount, title]) =>
      amount > 0
        ? html("span", { title, style: { "--colour": colour, flex: `${amount} 1 0` } })
        : null
    )
  );

/** The end of a long path says more than its start. */
const tail = (text, limit) => (text.length > limit ? `…${text.slice(1 - limit)}` : text);

/** `lines` are {line, text, tone, tags, gap, href}. */
function sourceBlock(path, lines) {
  return html(
    "div",
    { class: "source mono" },
    html("div", { class: "path" }, path),
    lines.map(({ line, text, tone, tags, gap, href }) =>
      html(
        href ? "a" : "div",
        { href, class: `line ${tone ? `lit ${tone}` : ""} ${gap ? "gap" : ""}` },
        html("span", { class: "number" }, line),
        html("span", { class: "text" }, text),
        tags
      )
    )
  );
}

/** A button that gives way to what `more` returns. */
function moreButton(text, more, wrap) {
  const show = () => {
    const rest = fill(new DocumentFragment(), more());
    const first = rest.firstElementChild;
    button.replaceWith(rest);
    if (first.tabIndex < 0) first.tabIndex = -1;
    // The button had the focus, and the keyboard goes on from here.
    first.focus({ preventScroll: true });
  };
  const button = wrap(html("button", { type: "button", onclick: show }, text));
  return button;
}

const MOST_AT_ONCE = 500;

/**
 * The first few, and the rest only on request: a run can have thousands of compiles, kernels or
 * tensors.
 */
function fewThenAll(items, limit, build, wrap = (button) => button) {
  const rest = items.slice(limit);
  const text =
    rest.length > MOST_AT_ONCE
      ? `Show ${MOST_AT_ONCE} of ${number(rest.length)} more`
      : `Show ${rest.length} more`;
  const more =
    rest.length > 0 && moreButton(text, () => fewThenAll(rest, MOST_AT_ONCE, build, wrap), wrap);
  return present([items.slice(0, limit).map(build), more]);
}
