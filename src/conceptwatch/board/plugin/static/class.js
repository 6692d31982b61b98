import { card, conceptName, pictureLegend, scatter } from "./concepts.js";
import { treatment } from "./debiasing.js";
import { badge, dated, decimal, figure, hint, html, percent } from "./dom.js";
import { since, verdictsOf } from "./overview.js";
import { trendChart } from "./trend.js";

function evidence(part, verdict, images) {
  const row = (tiles, place) => {
    const [own, ...donors] = images?.[place] ?? [];
    return [
      html("div", { class: "tiles" },
        tiles.map(([p, caption], column) => figure(part.address(p), caption, caption, `swap/${place}/${column}`))),
      own && html("small", { class: "origin" }, `${own}, with ${[...new Set(donors)].filter(Boolean).join(" and ")}`),
    ];
  };
  return html(
    "section",
    {},
    html("h3", {}, "The same object, with other surroundings"),
    hint("The largest losses, with the model's score under each picture. ",
      verdict.has_phantom && "Where the object is erased, its surroundings alone bring that score up."),
    dated(part),
    part.data.map(row),
  );
}

function cause(part, { concepts, restored, restored_by_chance: byChance }) {
  const alikeOf = (entry) => concepts.filter(({ index }) => entry.alike.some((other) => other[1] === index));
  const facts = (entry) => [
    html("b", {}, percent(entry.restored)), " of the loss",
    alikeOf(entry).map((each) => `, and #${each.index} ${percent(each.restored)}`).join(""), ". It is active in the ",
    entry.side ? "foreign surroundings, and speaks against the class." : "usual surroundings.",
  ];
  return html(
    "section",
    {},
    html("h3", {}, "What carries the loss"),
    hint(`Given these concepts' activations from the usual background, the foreign image gets ${percent(restored)} `,
      "of the lost score back. ", byChance != null && `With others of their layer it gets ${percent(byChance)}. `,
      "The crops are where each is most active."),
    dated(part),
    html("div", { class: "cards" }, part.data.cards.map((entry) => card(part, entry, facts(entry), "carrier"))),
  );
}

export async function classView(source, { name }) {
  const { verdicts, part } = await verdictsOf(source);
  const verdict = verdicts?.find((each) => each.name === name);
  if (!verdict) return hint("This validation has no objects of this class.");
  const isDoubted = ["alert", "undecided"].includes(verdict.status);
  const parts = [`concepts/${verdict.label}`, `atlas/${verdict.label}`, "criteria",
    isDoubted && `evidence/${verdict.key}`, isDoubted && `cause/${verdict.key}`];
  const [trends, treated, concepts, atlas, criteria, swaps, causes] = await Promise.all([
    source.trends(), treatment(source, verdict), ...parts.map((each) => each && source.part("context_bias", each)),
  ]);
  // Formats 1 to 3 have the concepts of an alert among the class's own.
  const carriers = new Set(causes ? [] : verdict.concepts?.map(conceptName));
  const cards = new Map(atlas?.data.entries.flatMap((entry) => {
    const facts = [html("b", {}, percent(entry.relevance, 1)), " of the relevance, context ", html("b", {}, decimal(entry.context)),
      entry.sensitivity == null ? "." : `, background sensitivity ${decimal(entry.sensitivity)}.`];
    const own = card(atlas, entry, facts, carriers.has(conceptName(entry)) ? "carrier" : "concept");
    return [entry, ...(entry.alike ?? []).map(([layer, index]) => ({ layer, index }))].map((each) => [conceptName(each), own]);
  }));
  return [
    html("h2", { tabindex: -1, "data-key": "title" }, verdict.name, badge(verdict.status)),
    html("p", { class: "sentence" }, verdict.message, since(verdict) && ` The alert is open ${since(verdict)}.`),
    dated(part, "figures"),
    (swaps || atlas) && pictureLegend(),
    swaps && evidence(swaps, verdict, causes?.data.images),
    causes && causes.data.cards.length > 0 && cause(causes, verdict),
    treated,
    trendChart(trends[verdict.key], part.moment, criteria?.data.threshold),
    concepts ? scatter(concepts, cards) : hint("No concepts were measured for this class."),
    concepts && !atlas && hint("A few classes are drawn at each measurement, and this one has not been yet."),
    atlas && html(
      "section",
      {},
      html("h3", {}, "What each concept responds to"),
      hint("Its heatmap on one example, and what its most relevant neuron sees in different scenes. Choose a picture to enlarge it."),
      dated(atlas),
      html("div", { class: "tiles" },
        figure(atlas.address(atlas.data.photo), atlas.data.name || "the example", undefined, "example"),
        figure(atlas.address(atlas.data.whole), "its whole explanation", undefined, "whole")),
      html("div", { class: "cards" }, [...new Set(cards.values())]),
    ),
  ];
}
