// In the HTML file this stands in for server.js, and answers from the data in the page.

const stored = JSON.parse(document.getElementById("records").textContent);

export async function get(route, { monitor, name } = {}) {
  return route === "part" ? (stored.parts[`${monitor}/${name}`] ?? null) : stored[route];
}

export const pictureAddress = ({ monitor, moment, place }) =>
  `data:image/jpeg;base64,${stored.pictures[`${monitor}/${moment}/${place}`]}`;

export const isLive = false;
