import { chart } from "./chart.js";
import { dated, decimal, hint, html, missing, notes, percent, svg } from "./dom.js";

function curves({ counts, name }, { mean, error, margin, margin_error }, verb) {
  const edge = (side, sign) => mean[side].map((value, i) => value + sign * error[side][i]);
  const all = [0, 1].flatMap((side) => [...edge(side, 1), ...edge(side, -1)]);
  const options = {
    width: 380,
    height: 220,
    label: `${name}: the logit as concepts are ${verb}`,
    across: { range: [0, counts.at(-1)], title: `concepts ${verb}` },
    up: { range: [Math.min(...all) - 1e-6, Math.max(...all) + 1e-6], title: "change of the logit" },
  };
  const draw = (x, y) => {
    const points = (values) => values.map((value, i) => `${x(counts[i])},${y(value)}`);
    return [1, 0].map((side) =>
      svg("g", { class: side ? "random" : "ranked" },
        svg("polygon", { points: [...points(edge(side, 1)), ...points(edge(side, -1)).reverse()].join(" ") }),
        svg("polyline", { points: points(mean[side]).join(" ") })));
  };
  const caption = `margin over random ${decimal(margin)} ± ${decimal(margin_error)}`;
  return html("figure", {}, chart(options, draw), html("figcaption", {}, caption));
}

/** Formats 1 to 3 do not tell too few objects from a ranking that is no better than random. */
const finding = ({ beats_random: isFaithful, finding: text }) =>
  html("span", { class: `badge ${isFaithful ? "clean" : "undecided"}` },
    text ?? (isFaithful ? "faithful" : "not shown to beat random"));

export async function faithfulness(source) {
  const [part, lines] = await Promise.all(["curves", "notes"].map((n) => source.part("faithfulness", n)));
  if (!part) return missing(source, "faithfulness", "faithfulness curves", "cw.FaithfulnessMonitor()");
  return [
    hint("If an explanation is faithful, taking away its top concepts lowers the logit sooner ",
      "than taking random ones, and putting them back raises it sooner. Bands and ± are standard errors."),
    dated(part, "curves"),
    html("ul", { class: "legend inline" },
      html("li", { class: "ranked" }, part.data.ranking), html("li", { class: "random" }, "random")),
    part.data.layers.map((layer) =>
      html("section", {},
        html("h3", {}, html("code", {}, layer.name), finding(layer)),
        hint(`${layer.objects} objects. ${percent(layer.complexity.share)} of the concepts hold 80% of the attribution.`),
        html("div", { class: "beside" },
          curves(layer, layer.flipping, "flipped"), curves(layer, layer.insertion, "inserted")))),
    notes(lines),
  ];
}
