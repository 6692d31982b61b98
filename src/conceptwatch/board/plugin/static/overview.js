import { badge, hint, html, missing, notes, percent, svg, table } from "./dom.js";

const LOWEST = -0.25;
const clamp = (value) => Math.min(1, Math.max(LOWEST, value ?? LOWEST));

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

function trend(values, place, status) {
  const x = (i) => (values.length > 1 ? 4 + (82 * i) / (values.length - 1) : 45);
  const y = (value) => 23 - (20 * (clamp(value) - LOWEST)) / (1 - LOWEST);
  const points = values.flatMap((value, i) => (value == null ? [] : [`${x(i)} ${y(value)}h0`]));
  const latest = values.findLastIndex((value, i) => value != null && i <= place);
  const known = values.filter((value) => value != null);
  const label = `from ${percent(known[0])} to ${percent(known.at(-1))}`;
  return svg(
    "svg",
    { class: `mark ${status}`, width: 90, height: 26, role: "img", "aria-label": label },
    svg("line", { class: "grid", x1: 4, x2: 86, y1: y(0), y2: y(0) }),
    svg("path", { d: `M${points.join("L")}` }),
    latest >= 0 && svg("circle", { cx: x(latest), cy: y(values[latest]), r: 2.5 }),
  );
}

const AGAINST = {
  "worst backgrounds": "the worst backgrounds",
  rim: "a foreign rim",
  place: "other places",
  synthetic: "synthetic backgrounds",
};

function remark({ leans_on, neighbours = [], test, has_phantom, phantom, reason, objects, tested_at }) {
  const other = neighbours.join(" and ") || AGAINST[test];
  const against = other && `against ${other}`;
  const alone = has_phantom && `phantom ${percent(phantom)}`;
  const cause = leans_on != null ? `leans on ${leans_on}` : against;
  const age = tested_at != null && `as of step ${tested_at}`;
  return [objects && `${objects} objects`, cause, alone, reason, age].filter(Boolean).join("; ");
}

export async function verdictsOf(source) {
  const verdicts = await source.part("context_bias", "verdicts");
  const classes = verdicts ? null : await source.part("context_bias", "classes");
  const untested = ([label, name]) => ({ label, name, status: "not tested", reason: "swaps=False" });
  const rank = ({ status, reliance }) => (status === "alert" ? 1e3 : 0) + (reliance ?? -1e3);
  // A class has a verdict for each data loader.
  const keyed = (each) =>
    each.loader ? { ...each, key: `${each.label}/${each.loader}`, name: `${each.name} (loader ${each.loader})` }
      : { ...each, key: `${each.label}` };
  return (verdicts?.data ?? classes?.data.map(untested))?.map(keyed).sort((a, b) => rank(b) - rank(a));
}

/** A second run lists its classes in the order of the `leader`, so that rows can be compared. */
export async function overview(source, { open, leader }) {
  const [verdicts, trends, lines, leading] = await Promise.all([
    verdictsOf(source),
    source.trends(),
    source.part("context_bias", "notes"),
    leader && verdictsOf(leader),
  ]);
  if (!verdicts) return missing("verdicts", "cw.ContextBiasMonitor()");
  const order = [...(leading || []), ...verdicts].map(({ key }) => key);
  verdicts.sort((a, b) => order.indexOf(a.key) - order.indexOf(b.key));
  const link = (verdict, text, kind) =>
    html("button", { class: kind, "data-key": `${kind}/${verdict.key}`, onclick: () => open(verdict.key) }, text);
  const row = (verdict) => {
    const { status, reliance, lower, upper } = verdict;
    const bounds = ` ${lower > -1 && lower != null ? percent(lower) : "under -100%"} to ${percent(upper)}`;
    return [
      link(verdict, verdict.name, "link"),
      badge(status),
      reliance != null && [html("b", {}, percent(reliance)), html("small", {}, bounds)],
      reliance != null && interval(verdict),
      trends[verdict.key] && trend(trends[verdict.key], source.place, status),
      html("small", { class: "remark" }, remark(verdict)),
    ];
  };
  const alerts = verdicts.filter(({ status }) => status === "alert");
  return [
    html("div", { class: "alerts" }, alerts.slice(0, 3).map((a) => link(a, a.message, "banner"))),
    html("div", { class: "listing" },
      table(["class", "verdict", "reliance", "interval", "trend", ""], verdicts.map(row)),
      hint("Reliance is the share of its score that a class loses, on average, on the backgrounds ",
        "of images that lack it. Choose a class to see why."),
      notes(lines)),
  ];
}
