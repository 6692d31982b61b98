import { onAddress, readAddress, writeAddress } from "./address.js";
import { cams } from "./cams.js";
import { classView } from "./class.js";
import { hint, html, momentName } from "./dom.js";
import { faithfulness } from "./faithfulness.js";
import { overview } from "./overview.js";
import { Picker } from "./picker.js";
import { get, isLive } from "./server.js";

const VIEWS = new Map([
  [null, [overview, "Classes"]],
  ["faithfulness", [faithfulness, "Faithfulness"]],
  ["maps", [cams, "Activation maps"]],
]);
const POLL_MS = 3000;

const empty = () =>
  html("div", { class: "column" },
    html("h2", {}, "No concepts have been logged yet"),
    hint("Add this callback to your Lightning Trainer, and keep its TensorBoardLogger:"),
    html("pre", {}, "import conceptwatch as cw\n\ntrainer = Trainer(callbacks=[cw.ContextBiasMonitor()])"),
    hint("This page fills in after the first validation."));

function followTheme() {
  const set = (isDark) => document.documentElement.classList.toggle("dark", isDark);
  if (!isLive) return set(matchMedia("(prefers-color-scheme: dark)").matches);
  const outer = window.parent.document.body;
  const copy = () => set(outer.classList.contains("dark-mode"));
  new MutationObserver(copy).observe(outer, { attributeFilter: ["class"] });
  return copy();
}

class Tab {
  constructor() {
    Object.assign(this, { state: readAddress(), runs: new Map(), drawn: 0, listing: null, hasFailed: false });
    this.pickers = [
      new Picker("Run", false, (run, at, isStep) => this.go({ run, at }, isStep)),
      new Picker("Compare with", true, (versus, versusAt, isStep) => this.go({ versus, versusAt }, isStep)),
    ];
    this.buttons = new Map([...VIEWS].map(([view, [, title]]) =>
      [view, html("button", { onclick: () => this.go({ view, class: null }) }, title)]));
    this.status = html("span", { class: "undecided", role: "status" });
    this.header = html("header", { hidden: "" },
      html("nav", {}, [...this.buttons.values()], this.status),
      isLive && html("div", { class: "pickers" }, this.pickers.map(({ element }) => element)));
    this.main = html("main", {});
    document.addEventListener("keydown", ({ key }) => {
      const isZoomed = document.querySelector("dialog[open]");
      if (key === "Escape" && !isZoomed && this.state.class != null) this.go({ class: null });
    });
    onAddress(() => this.show(readAddress()));
  }

  /** The run is written out, so that the address still means it once there is a newer one. */
  go(change, isStep = true) {
    const state = { ...this.state, run: this.run };
    writeAddress(state, false);
    writeAddress(Object.assign(state, change), isStep);
    return this.show(state);
  }

  async show(state) {
    const before = this.state;
    if (JSON.stringify(state) === JSON.stringify(before)) return;
    this.state = state;
    await this.draw();
    if (state.class === before.class && state.view === before.view) return;
    window.scrollTo(0, 0);
    this.focusOn(state.class == null ? `0/link/${before.class}` : "0/title");
  }

  /** The newest run is the first choice. */
  get run() {
    this.firstRun ??= [...this.runs.keys()].at(-1);
    return this.state.run ?? this.firstRun ?? null;
  }

  get focusables() {
    return [...this.main.children].flatMap((column, place) =>
      [...column.querySelectorAll("[data-key]")].map((each) => [`${place}/${each.dataset.key}`, each]));
  }

  focusOn(key, options) {
    new Map(this.focusables).get(key)?.focus(options);
  }

  async column(source, place, sources) {
    const { view, class: name } = this.state;
    const draw = name != null ? classView : (VIEWS.get(view) ?? VIEWS.get(null))[0];
    const content = source.moment.is_newer
      ? hint("A later release of conceptwatch wrote this run. Upgrade the package to see it.")
      : await draw(source, { name, sources, open: (chosen) => this.go({ class: chosen }) });
    const title = sources.length > 1 && `${source.run}, ${momentName(source.moment)}`;
    return html("div", { class: "column" }, html("p", { class: "run" }, title), content);
  }

  async draw() {
    const [turn, { state }] = [++this.drawn, this];
    for (const [view, button] of this.buttons) button.setAttribute("aria-current", view === state.view);
    this.pickers[0].show(this.runs, this.run, state.at);
    this.pickers[1].show(this.runs, state.versus, state.versusAt);
    const sources = this.pickers.map(({ source }) => source).filter(Boolean);
    const names = JSON.stringify(sources.map(({ run }) => run));
    if (names !== this.shownRuns) this.main.replaceChildren(hint("Loading…"));
    this.shownRuns = names;
    const failed = (error) => html("div", { class: "column" }, hint(`Could not load this: ${error.message}`));
    let hasFailed = false;
    const columns = await Promise.all(sources.map((...given) =>
      this.column(...given).catch((error) => ((hasFailed = true), failed(error)))));
    if (turn !== this.drawn) return;
    const [focused] = this.focusables.find(([, each]) => each === document.activeElement) ?? [];
    const absent = this.runs.size > 0 && hint(`There is no run named ${this.run} here yet.`);
    this.hasFailed = hasFailed;
    this.main.classList.toggle("aligned", state.view == null && state.class == null);
    this.main.replaceChildren(...(columns.length ? columns : [absent || empty()]));
    this.focusOn(focused, { preventScroll: true });
  }

  /** What the shown runs have written, and whether a request failed, decide if it draws again. */
  async poll() {
    const runs = await get("runs").catch(() => null);
    this.status.textContent = runs ? "" : "TensorBoard does not answer. Trying again…";
    this.hasFailed ||= !runs;
    if (runs) {
      const shown = (listed) => JSON.stringify([this.run, this.state.versus].map((run) => listed.get(run)));
      const [before, names] = [shown(this.runs), JSON.stringify(runs.map(([run]) => run))];
      const isStale = this.hasFailed || names !== this.listing || shown(new Map(runs)) !== before;
      this.listing = names;
      this.header.hidden = !runs.length;
      const kept = ([run, moments]) =>
        [run, JSON.stringify(moments) === JSON.stringify(this.runs.get(run)) ? this.runs.get(run) : moments];
      this.runs = new Map(runs.map(kept));
      if (isStale) await this.draw();
    }
    if (isLive) setTimeout(() => this.poll(), POLL_MS);
  }
}

export function render() {
  const tab = new Tab();
  document.documentElement.lang = "en";
  if (isLive) document.head.append(html("link", { rel: "stylesheet", href: "./style.css" }));
  document.body.append(tab.header, tab.main);
  followTheme();
  tab.poll();
}
