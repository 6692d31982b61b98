import { chart } from "./chart.js";
import { badge, decimal, figure, hint, html, momentName, percent, svg } from "./dom.js";
import { verdictsOf } from "./overview.js";

const conceptName = ({ layer, index }) => `${layer} #${index}`;
const dated = (part, what = "pictures") => part.isEarlier && hint(`These ${what} are from ${momentName(part.moment)}.`);

function evidence(part, verdict) {
  return html(
    "section",
    {},
    html("h3", {}, "The same object, with other surroundings"),
    hint("The largest losses, with the model's score under each picture. ",
      verdict.has_phantom && "Where the object is erased, its surroundings alone bring that score up. ",
      verdict.concepts.length > 0 && "The heatmaps are the concepts that carry the alert."),
    dated(part),
    part.data.map((tiles) =>
      html("div", { class: "tiles" }, tiles.map(([p, caption]) => figure(part.address(p), caption)))),
  );
}

function scatter(part, carriers, cards) {
  const { layers, objects } = part.data;
  const points = layers.flatMap(({ name, concepts }, depth) =>
    concepts.map(([index, relevance, context]) => ({ layer: name, index, relevance, context, depth })));
  const shown = points.filter(({ context }) => context != null);
  const highest = 1.1 * Math.max(0.01, ...shown.map(({ relevance }) => relevance));
  const options = {
    width: 560,
    height: 270,
    label: "Concepts by share of relevance and context score",
    across: { range: [0, 1], title: "context score (0: on the object, 1: on the background)" },
    up: { range: [0, highest], title: "share of relevance", format: (v) => percent(v, +(highest < 0.05)) },
  };
  const dot = (x, y) => (point) => {
    const [name, card] = [conceptName(point), cards.get(conceptName(point))];
    const [cx, cy] = [x(point.context), y(point.relevance)];
    return svg(
      "g",
      { class: `layer-${point.depth % 6}${card ? " drawn" : ""}`, onclick: () => card?.focus() },
      svg("title", {}, `${name}: ${percent(point.relevance, 1)}, context ${decimal(point.context)}`),
      carriers.has(name) && svg("circle", { class: "ring", cx, cy, r: 8.5 }),
      svg("circle", { cx, cy, r: card ? 5 : 3 }),
      carriers.has(name) && svg("text", { x: cx + 11, y: cy + 4 }, `#${point.index}`),
    );
  };
  const key = ({ name, context }, depth) =>
    html("li", { class: `layer-${depth % 6}` }, html("code", {}, name), ` context ${decimal(context)}`);
  return html(
    "section",
    {},
    html("h3", {}, "Concepts"),
    hint(`A concept is one channel of a layer. Means over ${objects} objects. `,
      "The upper right holds those that matter and look away from the object."),
    dated(part, "scores"),
    html("div", { class: "beside" },
      chart(options, (x, y) => shown.map(dot(x, y))),
      html("ul", { class: "legend" }, layers.map(key),
        carriers.size > 0 && html("li", { class: "ringed" }, "carries the alert"))),
  );
}

function card(part, entry, isCarrier) {
  const name = conceptName(entry);
  return html(
    "article",
    { class: isCarrier ? "card carrier" : "card", tabindex: 0, "aria-label": name },
    html("h4", {}, html("code", {}, name), isCarrier && html("span", { class: "badge alert" }, "carries the alert")),
    html("p", {}, html("b", {}, percent(entry.relevance, 1)), " of the relevance, context ",
      html("b", {}, decimal(entry.context))),
    html("div", { class: "pictures" },
      figure(part.address(entry.heatmap), "", `Heatmap of ${name}`),
      html("div", { class: "crops" },
        entry.references.map((p) => figure(part.address(p), "", `A crop for ${name}`)))),
  );
}

export async function classView(source, { key }) {
  const [label] = key.split("/");
  const [verdicts, concepts, atlas] = await Promise.all([
    verdictsOf(source),
    source.part("context_bias", `concepts/${label}`, true),
    source.part("context_bias", `atlas/${label}`, true),
  ]);
  const verdict = verdicts?.find((each) => each.key === key);
  if (!verdict) return hint("This validation has no objects of this class.");
  const swaps = ["alert", "undecided"].includes(verdict.status) &&
    (await source.part("context_bias", `evidence/${key}`, true));
  const carriers = new Set(verdict.concepts?.map(conceptName));
  const cards = new Map(
    atlas?.data.entries.map((e) => [conceptName(e), card(atlas, e, carriers.has(conceptName(e)))]));
  return [
    html("h2", { tabindex: -1 }, verdict.name, badge(verdict.status)),
    html("p", { class: "sentence" }, verdict.message),
    swaps && evidence(swaps, verdict),
    concepts ? scatter(concepts, carriers, cards) : hint("No concepts were measured for this class."),
    concepts && !atlas && hint("A few classes are drawn at each measurement, and this one has not been yet."),
    atlas && html(
      "section",
      {},
      html("h3", {}, "What each concept responds to"),
      hint("Its heatmap on one example, and crops of the objects for which it is most relevant."),
      dated(atlas),
      html("div", { class: "tiles" },
        figure(atlas.address(atlas.data.photo), "the example"),
        figure(atlas.address(atlas.data.whole), "its whole explanation")),
      html("div", { class: "cards" }, [...cards.values()]),
    ),
  ];
}
