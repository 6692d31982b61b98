import { dated, figure, hint, html, percent, table } from "./dom.js";

const FIGURES = [["reliance", "reliance"], ["score", "score in context"], ["false_positives", "false positives"]];

/** By label, what `ContextDebiasing` did to each class that it treated. */
export async function treatments(source) {
  const part = source.has("debias") && (await source.part("debias", "classes"));
  return { part, byLabel: new Map(part ? part.data.map((each) => [each.label, each]) : []) };
}

export async function treatment(source, { label }) {
  const { part, byLabel } = await treatments(source);
  const own = byLabel.get(label);
  if (!own) return null;
  const batch = await source.part("debias", "batch");
  const row = ([key, title]) => [title, percent(own.before[key]), percent(own.now[key])];
  return html(
    "section",
    { class: "treatment" },
    html("h3", {}, "Removing the bias"),
    hint(own.message),
    dated(part, "figures"),
    table(["", "before", "now"], FIGURES.map(row)),
    batch && html("div", { class: "tiles" },
      batch.data.map(([p, caption], place) => figure(batch.address(p), caption, caption, `treated/${place}`))),
  );
}
