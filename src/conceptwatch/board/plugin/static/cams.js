import { decimal, figure, hint, html, missing, notes, table } from "./dom.js";

export async function cams(source) {
  const [part, lines] = await Promise.all(["cams", "notes"].map((name) => source.part("cam", name)));
  if (!part) return lines ? notes(lines) : missing("activation maps", "cw.CAMMonitor()");
  const figures = Object.entries(part.data.figures);
  return [
    hint("CAMIoU is a map's overlap with the objects (FG, higher is better) and with the ",
      "background (BG, lower is better)."),
    table(["method", "FG", "BG"], figures.map(([name, { fg, bg }]) => [name, decimal(fg), decimal(bg)])),
    part.data.rows.map(({ title, tiles }) =>
      html("section", {}, html("h3", {}, title),
        html("div", { class: "tiles" }, tiles.map(([p, caption]) => figure(part.address(p), caption))))),
  ];
}
