import { chart } from "./chart.js";
import { hint, html, momentName, percent, svg } from "./dom.js";

export const LOWEST = -0.25;
export const clamp = (value) => Math.min(1, Math.max(LOWEST, value ?? LOWEST));

const described = (point) => `${momentName(point)}: ${percent(point.reliance)}`;

/** `points` are a class's measurements, and the dot is the one that is shown. */
export function sparkline(points, moment, status, threshold) {
  const x = (i) => (points.length > 1 ? 4 + (82 * i) / (points.length - 1) : 45);
  const y = (value) => 23 - (20 * (clamp(value) - LOWEST)) / (1 - LOWEST);
  const shown = points.findIndex(({ id }) => id === moment.id);
  const label = `from ${described(points[0])}, to ${described(points.at(-1))}`;
  const [first, last] = [points[0], points.at(-1)];
  return html("span", { class: "trend", title: label },
    svg(
      "svg",
      { class: `mark ${status}`, width: 90, height: 26, role: "img", "aria-label": label },
      svg("line", { class: "grid", x1: 4, x2: 86, y1: y(0), y2: y(0) }),
      threshold != null && svg("line", { class: "limit", x1: 4, x2: 86, y1: y(threshold), y2: y(threshold) }),
      svg("path", { d: `M${points.map((point, i) => `${x(i)} ${y(point.reliance)}h0`).join("L")}` }),
      shown >= 0 && svg("circle", { cx: x(shown), cy: y(points[shown].reliance), r: 2.5 }),
    ),
    last.epoch > first.epoch && html("small", {}, `${first.epoch}–${last.epoch}`));
}

export function trendChart(all, moment, threshold) {
  const points = all?.filter(({ stage }) => stage === "fit") ?? [];
  if (points.length < 2) return null;
  // Several validations of one epoch are told apart by their step.
  const by = new Set(points.map(({ epoch }) => epoch)).size === points.length ? "epoch" : "step";
  const range = [points[0][by], points.at(-1)[by]];
  const options = {
    width: 560,
    height: 190,
    label: "Reliance at each measurement",
    across: { range, title: by, isWhole: true },
    up: { range: [LOWEST, 1], title: "reliance", format: (value) => percent(value) },
  };
  const draw = (x, y) => [
    threshold != null && [
      svg("line", { class: "limit", x1: x(range[0]), x2: x(range[1]), y1: y(threshold), y2: y(threshold) }),
      svg("text", { x: x(range[1]), y: y(threshold) - 4, "text-anchor": "end" }, `threshold ${percent(threshold)}`),
    ],
    svg("g", { class: "ranked drawn" },
      svg("polyline", { points: points.map((p) => `${x(p[by])},${y(clamp(p.reliance))}`).join(" ") }),
      points.map((p) => svg("circle", { cx: x(p[by]), cy: y(clamp(p.reliance)), r: p.id === moment.id ? 5 : 2.5 },
        svg("title", {}, described(p))))),
  ];
  return html("section", { class: "history" }, html("h3", {}, "Over the run"),
    hint("An alert starts once the reliance is surely over the threshold."), chart(options, draw));
}
