import { cams } from "./cams.js";
import { classView } from "./class.js";
import { hint, html, momentName } from "./dom.js";
import { faithfulness } from "./faithfulness.js";
import { overview } from "./overview.js";
import { Picker } from "./picker.js";
import { get } from "./source.js";

const VIEWS = new Map([[overview, "Classes"], [faithfulness, "Faithfulness"], [cams, "Activation maps"]]);
const POLL_MS = 5000;

const empty = () =>
  html("div", { class: "column" },
    html("h2", {}, "No concepts have been logged yet"),
    hint("Add this callback to your Lightning Trainer, and keep its TensorBoardLogger:"),
    html("pre", {}, "import conceptwatch as cw\n\ntrainer = Trainer(callbacks=[cw.ContextBiasMonitor()])"),
    hint("This page fills in after the first validation."));

function followTheme() {
  const outer = window.parent.document.body;
  const copy = () => document.documentElement.classList.toggle("dark", outer.classList.contains("dark-mode"));
  new MutationObserver(copy).observe(outer, { attributeFilter: ["class"] });
  copy();
}

class Tab {
  constructor() {
    Object.assign(this, { view: overview, key: null, drawn: 0, listing: null });
    this.pickers = [["Run", false], ["Compare with", true]].map((own) => new Picker(...own, () => this.draw()));
    this.buttons = new Map(
      [...VIEWS].map(([view, title]) => [view, html("button", { onclick: () => this.go(view) }, title)]));
    this.header = html("header", { hidden: "" },
      html("nav", {}, [...this.buttons.values()]), this.pickers.map(({ element }) => element));
    this.main = html("main", {});
    document.addEventListener("keydown", ({ key }) => {
      if (key === "Escape" && this.view === classView) this.go(overview);
    });
  }

  async go(view, key = this.key) {
    const isBack = this.view === classView && view === overview;
    Object.assign(this, { view, key });
    await this.draw();
    window.scrollTo(0, 0);
    if (view === classView) this.main.querySelector("h2")?.focus({ preventScroll: true });
    if (isBack) this.focusOn(`link/${key}`);
  }

  focusOn(key, options) {
    [...this.main.querySelectorAll("[data-key]")].find((e) => e.dataset.key === key)?.focus(options);
  }

  get sources() {
    return this.pickers.map(({ source }) => source).filter(Boolean);
  }

  async column(source, place, sources) {
    const context = {
      key: this.key,
      leader: place > 0 && sources[0],
      open: (key) => this.go(classView, key),
    };
    const content = source.moment.is_newer
      ? hint("A later release of conceptwatch wrote this run. Upgrade the package to see it.")
      : await this.view(source, context).catch((error) => hint(`Could not load this: ${error.message}`));
    const title = sources.length > 1 && `${source.run}, ${momentName(source.moment)}`;
    return html("div", { class: "column" }, html("p", { class: "run" }, title), content);
  }

  async draw() {
    const turn = ++this.drawn;
    for (const [view, button] of this.buttons) {
      button.setAttribute("aria-current", view === (this.view === classView ? overview : this.view));
    }
    const columns = await Promise.all(this.sources.map((...given) => this.column(...given)));
    if (turn !== this.drawn) return;
    const focused = document.activeElement.dataset.key;
    this.main.classList.toggle("aligned", this.view === overview);
    this.main.replaceChildren(...(columns.length ? columns : [empty()]));
    if (focused) this.focusOn(focused, { preventScroll: true });
  }

  /** A new validation redraws the page only for someone who follows its run. */
  async poll() {
    const runs = await get("runs").catch(() => null);
    if (runs && JSON.stringify(runs) !== this.listing) {
      const position = () => JSON.stringify(this.sources.map(({ run, moment }) => [run, moment]));
      const before = this.listing && position();
      this.listing = JSON.stringify(runs);
      this.header.hidden = !runs.length;
      for (const picker of this.pickers) picker.offer(new Map(runs));
      if (position() !== before) await this.draw();
    }
    setTimeout(() => this.poll(), POLL_MS);
  }
}

export function render() {
  const tab = new Tab();
  document.documentElement.lang = "en";
  document.head.append(html("link", { rel: "stylesheet", href: "./style.css" }));
  document.body.append(tab.header, tab.main);
  followTheme();
  tab.poll();
}
