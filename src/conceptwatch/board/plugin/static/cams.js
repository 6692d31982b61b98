import { dated, decimal, figure, hint, html, missing, notes, table } from "./dom.js";

export async function cams(source) {
  const [part, lines] = await Promise.all(["cams", "notes"].map((name) => source.part("cam", name)));
  if (!part) return lines ? notes(lines) : missing(source, "cam", "activation maps", "cw.CAMMonitor()");
  const { figures, classes = [], rows } = part.data;
  const row = ([name, own]) => [name, ...own.map(({ fg, bg }) => `${decimal(fg)} / ${decimal(bg)}`)];
  return [
    hint("CAMIoU is a map's overlap with the objects (FG, higher is better) and with the ",
      "background (BG, lower is better)."),
    dated(part, "maps"),
    table(["FG / BG", ...Object.keys(figures)], [["all", Object.values(figures)], ...classes].map(row)),
    html("ul", { class: "legend inline" },
      html("li", { class: "outline" }, "labelled"), html("li", { class: "predicted" }, "a predicted box"),
      html("li", { class: "heat" }, "the map, from low to high")),
    rows.map(({ title, tiles }, place) =>
      html("section", {}, html("h3", {}, title), html("div", { class: "tiles" },
        tiles.map(([p, caption], column) => figure(part.address(p), caption, caption, `${place}/${column}`))))),
    notes(lines),
  ];
}
