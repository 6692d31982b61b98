// Requests are relative, so they work behind --path_prefix and reach no other host.

export async function get(route, query = {}) {
  const response = await fetch(`./${route}?${new URLSearchParams(query)}`);
  if (!response.ok) throw new Error(`TensorBoard answered ${response.status} for ${route}.`);
  return response.json();
}

/** One run at one of its validations. */
export class Source {
  constructor(run, moments, place) {
    Object.assign(this, { run, moments, place, moment: moments[place] });
  }

  /** With `earlier`, the latest such part up to now: not every measurement draws every class. */
  async part(monitor, name, earlier = false) {
    const { run } = this;
    const part = await get("part", { run, monitor, name, earlier, moment: this.moment.id });
    const address = ({ picture }) =>
      `./picture?${new URLSearchParams({ run, monitor, moment: part.moment.id, place: picture })}`;
    return part && { ...part, address, isEarlier: part.moment.id !== this.moment.id };
  }

  /** The same for all of a run's validations, so it is asked for once. */
  trends() {
    this.moments.trends ??= get("trends", { run: this.run });
    return this.moments.trends;
  }
}
