import { svg } from "./dom.js";

const MARGIN = { left: 48, right: 12, top: 10, bottom: 38 };

function ticks([low, high]) {
  const rough = (high - low) / 5;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / step);
  const count = Math.floor(high / step + 1e-9) - first + 1;
  return Array.from({ length: count }, (_, i) => Number(((first + i) * step).toPrecision(6)));
}

/** Each axis is {range, title, format, isWhole}. `draw(x, y)` returns the marks. */
export function chart({ width, height, label, across, up }, draw) {
  const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
  const scale = ([low, high], from, to) => (v) => from + ((v - low) / (high - low)) * (to - from);
  const x = scale(across.range, MARGIN.left, right);
  const y = scale(up.range, bottom, MARGIN.top);
  const text = (at, anchor, content) => svg("text", { ...at, "text-anchor": anchor }, content);
  return svg(
    "svg",
    { class: "chart", viewBox: `0 0 ${width} ${height}`, width, role: "group", "aria-label": label },
    ticks(up.range).map((v) => [
      svg("line", { class: "grid", x1: MARGIN.left, x2: right, y1: y(v), y2: y(v) }),
      text({ x: MARGIN.left - 6, y: y(v) + 4 }, "end", (up.format ?? String)(v)),
    ]),
    ticks(across.range).filter((v) => !across.isWhole || Number.isInteger(v)).map((v) => text({ x: x(v), y: bottom + 15 }, "middle", String(v))),
    text({ x: (MARGIN.left + right) / 2, y: height - 4 }, "middle", across.title),
    text({ transform: `translate(11 ${bottom / 2}) rotate(-90)` }, "middle", up.title),
    draw(x, y),
  );
}
