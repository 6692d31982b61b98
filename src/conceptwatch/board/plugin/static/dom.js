// Elements are built from text nodes only, so users' text can never become markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

export const html = (tag, attributes, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const percent = (value, digits = 0) =>
  value == null ? "n/a" : `${Number((100 * value).toFixed(digits)).toFixed(digits)}%`;

export const decimal = (value) => (value == null ? "n/a" : value.toFixed(2));

export const hint = (...children) => html("p", { class: "hint" }, children);

export const badge = (status) =>
  html("span", { class: `badge ${status.replace(" ", "-")}` }, status);

function enlarge(source, description) {
  const dialog = html("dialog", { onclick: () => dialog.close(), onclose: () => dialog.remove() },
    html("img", { src: source, alt: description }), html("p", {}, description));
  document.body.append(dialog);
  dialog.showModal();
}

/** `key` tells it from the page's other pictures, so that it keeps the focus through an update. */
export const figure = (source, caption, description = caption, key = source) =>
  html(
    "figure",
    {},
    html("button", { "data-key": key, title: description, onclick: () => enlarge(source, description) },
      html("img", { src: source, alt: description, loading: "lazy" })),
    caption && html("figcaption", {}, caption),
  );

export const table = (headings, rows) =>
  html(
    "table",
    {},
    html("thead", {}, html("tr", {}, headings.map((text) => html("th", { scope: "col" }, text)))),
    html("tbody", {}, rows.map((cells) => html("tr", {}, cells.map((cell) => html("td", {}, cell))))),
  );

export const momentName = ({ stage, epoch, step }) =>
  step == null ? stage : `${stage === "fit" ? `epoch ${epoch}` : stage}, step ${step}`;

export const dated = (part, what = "pictures") =>
  part.isEarlier && hint(`These ${what} are from ${momentName(part.moment)}.`);

export const missing = (source, monitor, what, callback) =>
  source.has(monitor)
    ? hint(`No ${what} had been measured by this validation.`)
    : hint(`This run has no ${what} so far. They come from `, html("code", {}, callback),
      " among the Trainer's callbacks.");

export const notes = (part) =>
  (part?.data ?? []).map((line) => hint(`${line[0].toUpperCase()}${line.slice(1)}.`));
