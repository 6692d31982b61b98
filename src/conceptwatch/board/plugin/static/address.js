// What the page shows is kept in its address, so that it can be reloaded, shared and left by Back.

const KEYS = ["view", "class", "run", "at", "versus", "versusAt"];
const PREFIX = "concepts.";

/** Inside TensorBoard that is the outer page's address, whose other entries stay as they are. */
const page = window.parent;
const entries = () => page.location.hash.slice(1).split("&").filter(Boolean);

export function readAddress() {
  const given = new URLSearchParams(entries().join("&"));
  return Object.fromEntries(KEYS.map((key) => [key, given.get(PREFIX + key)]));
}

export function writeAddress(state, isStep) {
  const own = KEYS.filter((key) => state[key] != null)
    .map((key) => `${PREFIX}${key}=${encodeURIComponent(state[key].toWellFormed())}`);
  const address = new URL(page.location);
  address.hash = [...entries().filter((entry) => !entry.startsWith(PREFIX)), ...own].join("&");
  if (address.href === page.location.href) return;
  page.history[isStep ? "pushState" : "replaceState"](page.history.state, "", address);
}

export function onAddress(changed) {
  for (const event of ["popstate", "hashchange"]) page.addEventListener(event, changed);
}
