// Requests are relative, so they work behind --path_prefix and reach no other host.

export async function get(route, query = {}) {
  const response = await fetch(`./${route}?${new URLSearchParams(query)}`);
  if (!response.ok) throw new Error(`TensorBoard answered ${response.status} for ${route}.`);
  return response.json();
}

export const pictureAddress = (query) => `./picture?${new URLSearchParams(query)}`;

export const isLive = true;
