// Who is signed in. All tabs follow a change by loading again. After a sign-out, nothing of the last person is left.

const KEY = "sessionstore-key";
// It is new at each sign-in and sign-out, so a tab that slept through one notices that too.
const VISIT = "sessionstore-visit";
export const UNSENT = "sessionstore-unsent";
const REFUSED = "sessionstore-refused";
const tabs = new BroadcastChannel("sessionstore");

function beginVisit(visit) {
  sessionStorage.clear();
  if (visit) sessionStorage.setItem(VISIT, visit);
}

if (sessionStorage.getItem(VISIT) !== localStorage.getItem(VISIT)) beginVisit(localStorage.getItem(VISIT));

export const key = sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY);
export const wasRefused = Boolean(sessionStorage.getItem(REFUSED));
export let isLeaving = false;

// What was typed outlasts a key that is refused, and is shown again only to the person who typed it.
function follow({ visit, newKey, isRefused }) {
  const typed = (isRefused || !key) && sessionStorage.getItem(UNSENT);
  isLeaving = document.body.hidden = true;
  beginVisit(visit);
  if (typed) sessionStorage.setItem(UNSENT, typed);
  if (isRefused) sessionStorage.setItem(REFUSED, "yes");
  if (newKey) sessionStorage.setItem(KEY, newKey);
  if (key && !isRefused) history.replaceState(null, "", location.pathname);
  location.reload();
}

// A key of null signs out.
export function signIn(newKey, { remember = false, isRefused = false } = {}) {
  const change = { visit: String(Math.random()), newKey, isRefused };
  localStorage.setItem(VISIT, change.visit);
  if (remember) localStorage.setItem(KEY, newKey);
  else localStorage.removeItem(KEY);
  tabs.postMessage(change);
  follow(change);
}

tabs.onmessage = ({ data }) => (key && data.newKey === key ? sessionStorage.setItem(VISIT, data.visit) : follow(data));
addEventListener("pagehide", () => (isLeaving = true));
addEventListener("pageshow", (event) => event.persisted && location.reload());
