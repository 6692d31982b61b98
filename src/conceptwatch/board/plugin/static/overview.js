import { treatments } from "./debiasing.js";
import { badge, dated, hint, html, missing, notes, percent, svg, table } from "./dom.js";
import { LOWEST, clamp, sparkline } from "./trend.js";

function interval({ status, reliance, lower, upper }) {
  const x = (value) => 5 + (130 * (clamp(value) - LOWEST)) / (1 - LOWEST);
  return svg(
    "svg",
    { class: `mark ${status}`, width: 140, height: 18, "aria-hidden": true },
    svg("line", { class: "grid", x1: x(LOWEST), x2: x(1), y1: 9, y2: 9 }),
    svg("line", { class: "zero", x1: x(0), x2: x(0), y1: 1, y2: 17 }),
    svg("line", { class: "span", x1: x(lower), x2: x(upper), y1: 9, y2: 9 }),
    svg("circle", { cx: x(reliance), cy: 9, r: 4 }),
  );
}

const AGAINST = {
  "worst backgrounds": "the worst backgrounds",
  rim: "a foreign rim",
  "inner rim": "a foreign rim inside its box",
  place: "other places",
  synthetic: "synthetic backgrounds",
};

export const since = (verdict) => verdict.since != null && `since epoch ${verdict.since}`;

function remark(verdict, treated) {
  const { leans_on, neighbours = [], test, has_phantom, phantom, reason, objects, tested_at } = verdict;
  const other = neighbours.join(" and ") || AGAINST[test];
  const against = other && `against ${other}`;
  const alone = has_phantom && `phantom ${percent(phantom)}`;
  const cause = leans_on != null ? `leans on ${leans_on}` : against;
  const age = tested_at != null && `as of step ${tested_at}`;
  const before = treated && `${treated.state}, from ${percent(treated.before.reliance)}`;
  const open = since(verdict) && `alert ${since(verdict)}`;
  return [open, before, objects && `${objects} objects`, cause, alone, reason, age].filter(Boolean).join("; ");
}

/** With the part that they come from. Their names are distinct, and pair the classes of two runs. */
export async function verdictsOf(source) {
  const tested = await source.part("context_bias", "verdicts");
  const part = tested ?? (await source.part("context_bias", "classes"));
  const untested = ([label, name]) => ({ label, name, status: "not tested", reason: "swaps=False" });
  const rank = ({ status, reliance }) => (status === "alert" ? 1e3 : 0) + (reliance ?? -1e3);
  // A class has a verdict for each data loader.
  const keyed = (each) =>
    each.loader ? { ...each, key: `${each.label}/${each.loader}`, name: `${each.name} (loader ${each.loader})` }
      : { ...each, key: `${each.label}` };
  const verdicts = (tested?.data ?? part?.data.map(untested))?.map(keyed).sort((a, b) => rank(b) - rank(a));
  return { verdicts, part };
}

/** Runs side by side list the same classes in the same order. */
export async function overview(source, { open, sources }) {
  const [all, trends, lines, criteria, treated] = await Promise.all([
    Promise.all(sources.map(verdictsOf)),
    source.trends(),
    source.part("context_bias", "notes"),
    source.part("context_bias", "criteria"),
    treatments(source),
  ]);
  const { verdicts, part } = all[sources.indexOf(source)];
  if (!verdicts) return missing(source, "context_bias", "verdicts", "cw.ContextBiasMonitor()");
  const names = new Set(all.flatMap((each) => each.verdicts ?? []).map(({ name }) => name));
  const threshold = criteria?.data.threshold;
  const link = (name, text, kind) =>
    html("button", { class: kind, "data-key": `${kind}/${name}`, onclick: () => open(name) }, text);
  const row = (name) => {
    const verdict = verdicts.find((each) => each.name === name);
    if (!verdict) return [link(name, name, "link"), badge("absent"), "", "", "", ""];
    const { status, reliance, lower, upper } = verdict;
    const bounds = ` ${lower > -1 && lower != null ? percent(lower) : "under -100%"} to ${percent(upper)}`;
    const text = remark(verdict, treated.byLabel.get(verdict.label));
    return [
      link(name, name, "link"),
      badge(status),
      reliance != null && [html("b", {}, percent(reliance)), html("small", {}, bounds)],
      reliance != null && interval(verdict),
      trends[verdict.key] && sparkline(trends[verdict.key], part.moment, status, threshold),
      html("small", { class: "remark", title: text }, text),
    ];
  };
  const alerts = verdicts.filter(({ status }) => status === "alert");
  return [
    html("div", { class: "alerts" }, dated(part, "verdicts"),
      alerts.slice(0, 3).map((each) => link(each.name, each.message, "banner"))),
    html("div", { class: "listing" },
      table(["class", "verdict", "reliance", "interval", "over the epochs", ""], [...names].map(row)),
      hint("Reliance is the share of its score that a class loses, on average, on the backgrounds ",
        "of images that lack it. ", threshold != null && `The dashed line is the threshold of ${percent(threshold)}. `,
        "Choose a class to see why."),
      notes(lines)),
  ];
}
