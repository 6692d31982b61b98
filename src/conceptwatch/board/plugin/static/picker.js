import { html, momentName } from "./dom.js";
import { Source } from "./source.js";

/** Chooses a run and one of its validations. With none chosen, it follows a live run. */
export class Picker {
  /** `onchange` gets the run, the validation or null, and whether that is a step for Back. */
  constructor(title, isOptional, onchange) {
    Object.assign(this, { isOptional, moments: [], offered: null, source: null });
    this.select = html("select", { onchange: () => onchange(this.select.value || null, null, true) });
    this.slider = html("input", {
      type: "range",
      "aria-label": `${title}: validation`,
      oninput: () => {
        const isLatest = this.slider.value === this.slider.max;
        onchange(this.source.run, isLatest ? null : this.moments[this.slider.value].id, false);
      },
    });
    this.caption = html("output", {});
    this.element = html("div", { class: "picker" },
      html("label", {}, title, this.select), this.slider, this.caption);
  }

  show(runs, run, at) {
    const names = JSON.stringify([...runs.keys()]);
    if (names !== this.offered) {
      this.offered = names;
      this.select.replaceChildren(
        ...(this.isOptional ? [new Option("none", "")] : []),
        ...[...runs.keys()].map((name) => new Option(name, name)),
      );
    }
    this.select.value = run ?? "";
    this.moments = runs.get(run) ?? [];
    const [last, asked] = [this.moments.length - 1, this.moments.findIndex(({ id }) => id === at)];
    const place = asked < 0 ? last : asked;
    this.source = last < 0 ? null : new Source(run, this.moments, place);
    Object.assign(this.slider, { max: Math.max(0, last), value: place, hidden: last < 1 });
    this.caption.textContent = this.source ? momentName(this.source.moment) : "";
    this.slider.setAttribute("aria-valuetext", this.caption.textContent);
  }
}
