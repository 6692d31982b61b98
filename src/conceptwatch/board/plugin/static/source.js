import { get, pictureAddress } from "./server.js";

/** One run at one of its validations. */
export class Source {
  constructor(run, moments, place) {
    Object.assign(this, { run, moments, moment: moments[place] });
  }

  /** The latest such part up to now: monitors skip validations, and draw a few classes in each. */
  async part(monitor, name) {
    const { run } = this;
    const part = await get("part", { run, monitor, name, moment: this.moment.id });
    const address = ({ picture }) => pictureAddress({ run, monitor, moment: part.moment.id, place: picture });
    return part && { ...part, address, isEarlier: part.moment.id !== this.moment.id };
  }

  /** Whether the monitor wrote anything in this run, also later than now. */
  has(monitor) {
    return this.moments.some(({ monitors }) => monitors.includes(monitor));
  }

  /** The same for all of a run's validations, so it is asked for until it has come once. */
  async trends() {
    this.moments.trends ??= await get("trends", { run: this.run });
    return this.moments.trends;
  }
}
