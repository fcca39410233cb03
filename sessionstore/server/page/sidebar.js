// The list of conversations: the latest a page at a time, or those that a search finds.

import { call } from "./api.js";
import { byId, element } from "./dom.js";

const PAGE = 50;
let shown = { data: [], next: null };
let current = null;
let latestRequest = 0;
let unsaved = [];

export const linkTo = (id) => `#/${id}`;

// Resolves to the name of the user.
export async function list({ older = false } = {}) {
  const [request, query] = [++latestRequest, byId("search").value.trim().toWellFormed()];
  const filter = query ? `&q=${encodeURIComponent(query)}` : older ? `&after=${shown.next}` : "";
  const page = await call("GET", `v1/sessions?limit=${PAGE}${filter}`);
  if (request !== latestRequest) return page.user;
  shown = { ...page, data: [...(older && !query ? shown.data : []), ...page.data] };
  byId("user").textContent = page.user;
  byId("more").hidden = page.next === null;
  const outcome = page.has_more ? `These are the latest ${PAGE} that match.` : page.data.length ? "" : "No conversation matches.";
  byId("search-outcome").textContent = query && outcome;
  draw();
  return page.user;
}

// New conversations, whose first reply is still being made. Each is { session, name }.
export function listUnsaved(conversations) {
  unsaved = conversations;
  draw();
}

function draw() {
  const pending = byId("search").value.trim() ? [] : unsaved.map(unsavedView);
  byId("conversations").replaceChildren(...pending, ...shown.data.map(linkView));
  markCurrent(current);
}

export function markCurrent(session) {
  current = session;
  for (const link of byId("conversations").querySelectorAll("a")) link.ariaCurrent = link.hash === linkTo(session?.id) || link.unsaved === session ? "page" : null;
}

// What tells a branch from its original is at the end of its name, so that part is never cut off.
export function nameViews(name) {
  const [, stem, ending] = /^(.*?)( \((?:\d+|fork \w+)\))?$/s.exec(name);
  return [element("span", { className: "stem", dir: "auto" }, stem), ...(ending ? [element("span", {}, ending)] : [])];
}

const badge = (text) => element("em", { className: "quiet" }, text);

function unsavedView({ session, name }) {
  return element("li", {}, element("a", { href: "#", unsaved: session }, element("span", { className: "name" }, ...nameViews(name), badge("new"))));
}

function linkView({ id, name, pinned, message, excerpt, spans }) {
  const parts = message === null ? [element("span", { className: "stem", dir: "auto" }, ...marked(excerpt, spans))] : nameViews(name);
  const title = element("span", { className: "name" }, ...parts, pinned && badge("pinned"));
  const words = Number.isInteger(message) && element("small", { dir: "auto" }, ...marked(excerpt, spans));
  const found = words && { message, word: [...excerpt].slice(...spans[0]).join("") };
  return element("li", {}, element("a", { href: linkTo(id), found }, title, words));
}

// The server counts code points, and a JavaScript string does not.
function marked(text, spans) {
  const [chars, edges] = [[...text], [0, ...spans.flat()]];
  const pieces = edges.map((start, at) => chars.slice(start, edges[at + 1]).join(""));
  return pieces.map((piece, at) => (at % 2 ? element("mark", {}, piece) : piece));
}
