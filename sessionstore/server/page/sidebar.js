// The list of conversations: the latest a page at a time, or those that a search finds.

import { call } from "./api.js";
import { byId, element } from "./dom.js";

const PAGE = 50;
let shown = { data: [], next: null };
let currentId = null;
let latestRequest = 0;

export const linkTo = (id) => `#/${id}`;

export async function list({ older = false } = {}) {
  const [request, query] = [++latestRequest, byId("search").value.trim().toWellFormed()];
  const filter = query ? `&q=${encodeURIComponent(query)}` : older ? `&after=${shown.next}` : "";
  const page = await call("GET", `v1/sessions?limit=${PAGE}${filter}`);
  if (request !== latestRequest) return;
  shown = { ...page, data: [...(older && !query ? shown.data : []), ...page.data] };
  byId("user").textContent = page.user;
  byId("more").hidden = page.next === null;
  const outcome = page.has_more ? `These are the latest ${PAGE} that match.` : page.data.length ? "" : "No conversation matches.";
  byId("search-outcome").textContent = query && outcome;
  byId("conversations").replaceChildren(...shown.data.map(linkView));
  markCurrent(currentId);
}

export function markCurrent(id) {
  currentId = id;
  for (const link of byId("conversations").querySelectorAll("a")) link.ariaCurrent = link.hash === linkTo(id) ? "page" : null;
}

function linkView({ id, name, message, excerpt, spans }) {
  const title = element("span", { dir: "auto" }, ...(message === null ? marked(excerpt, spans) : [name]));
  const words = Number.isInteger(message) && element("small", { dir: "auto" }, ...marked(excerpt, spans));
  return element("li", {}, element("a", { href: linkTo(id), foundMessage: message }, title, words));
}

// The server counts code points, and a JavaScript string does not.
function marked(text, spans) {
  const [chars, edges] = [[...text], [0, ...spans.flat()]];
  const pieces = edges.map((start, at) => chars.slice(start, edges[at + 1]).join(""));
  return pieces.map((piece, at) => (at % 2 ? element("mark", {}, piece) : piece));
}
