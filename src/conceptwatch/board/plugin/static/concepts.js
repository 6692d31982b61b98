import { chart } from "./chart.js";
import { dated, decimal, figure, hint, html, percent, svg } from "./dom.js";

export const conceptName = ({ layer, index }) => `${layer} #${index}`;

export const pictureLegend = () =>
  html("ul", { class: "legend inline" },
    html("li", { class: "outline" }, "the labelled object"),
    html("li", { class: "heat" }, "relevance, from weak to strong"),
    html("li", { class: "against" }, "against the class"));

/** `facts` is a sentence about the concept. Those that show the same are named on its card. */
export function card(part, entry, facts, kind) {
  const name = conceptName(entry);
  const alike = (entry.alike ?? []).map(([layer, index]) => conceptName({ layer, index }));
  const crop = (picture, place) =>
    figure(part.address(picture), "", `${name} in ${entry.names?.[place] ?? "an image"}`, `${kind}/${name}/${place}`);
  return html(
    "article",
    { class: `card ${kind}`, tabindex: -1, "aria-label": name, "data-key": `${kind}/${name}` },
    html("h4", {}, html("code", {}, name), kind === "carrier" && html("span", { class: "badge alert" }, "carries the alert")),
    html("p", {}, facts, alike.length > 0 && html("small", {}, ` The same is shown by ${alike.join(", ")}.`)),
    html("div", { class: "pictures" },
      figure(part.address(entry.heatmap), "", `Heatmap of ${name}`, `${kind}/${name}/heatmap`),
      entry.references.map(crop)),
  );
}

/** Each label takes the first corner of its dot that is free, or is left out. */
function placeLabels(dots) {
  const taken = dots.map(({ cx, cy }) => [cx - 5, cy - 5, cx + 5, cy + 5]);
  const isFree = ([left, top, right, bottom]) =>
    taken.every((other) => right <= other[0] || left >= other[2] || bottom <= other[1] || top >= other[3]);
  for (const dot of dots.filter((each) => each.card)) {
    const width = 7.5 * `#${dot.index}`.length;
    const corners = [[7, -7], [-7 - width, -7], [-width / 2, -21], [-width / 2, 7]];
    const box = corners.map(([x, y]) => [dot.cx + x, dot.cy + y, dot.cx + x + width, dot.cy + y + 14]).find(isFree);
    if (box) taken.push((dot.label = box));
  }
}

/** `cards` are by concept name. */
export function scatter(part, cards) {
  const { layers, objects } = part.data;
  const shown = layers
    .flatMap(({ name, concepts }, depth) =>
      concepts.map(([index, relevance, context]) => ({ layer: name, index, relevance, context, depth })))
    .filter(({ context }) => context != null);
  const highest = 1.1 * Math.max(0.01, ...shown.map(({ relevance }) => relevance));
  const options = {
    width: 560,
    height: 270,
    label: "Concepts by share of relevance and context score",
    across: { range: [0, 1], title: "context score (0: on the object, 1: on the background)" },
    up: { range: [0, highest], title: "share of relevance", format: (v) => percent(v, +(highest < 0.05)) },
  };
  const draw = (x, y) => {
    const dots = shown.map((p) => ({ ...p, cx: x(p.context), cy: y(p.relevance), card: cards.get(conceptName(p)) }));
    placeLabels(dots);
    // Those with a card lie on top.
    return dots.sort((a, b) => !!a.card - !!b.card).map(({ cx, cy, card: own, label, ...point }) =>
      svg(
        "g",
        { class: `layer-${point.depth % 6}${own ? " drawn" : ""}`, onclick: () => own?.focus() },
        svg("title", {}, `${conceptName(point)}: ${percent(point.relevance, 1)}, context ${decimal(point.context)}`),
        svg("circle", { cx, cy, r: own ? 5 : 3 }),
        label && svg("text", { class: "label", x: label[0], y: label[3] - 3 }, `#${point.index}`),
      ));
  };
  const key = ({ name, context }, depth) =>
    html("li", { class: `layer-${depth % 6}` }, html("code", {}, name), ` context ${decimal(context)}`);
  return html(
    "section",
    {},
    html("h3", {}, "The concepts that it uses"),
    hint(`A concept is one channel of a layer. Means over ${objects} objects. `,
      "The upper right holds those that matter and look away from the object. A large dot leads to its pictures."),
    dated(part, "scores"),
    html("div", { class: "beside" }, chart(options, draw), html("ul", { class: "legend" }, layers.map(key))),
  );
}
