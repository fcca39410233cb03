// Who is signed in. All tabs follow a change by loading again, which leaves nothing of the last person in them.

const KEY = "sessionstore-key";
// It is new at each sign-in and sign-out, so a tab that slept through one notices that too.
const VISIT = "sessionstore-visit";
const tabs = new BroadcastChannel("sessionstore");

function beginVisit(visit) {
  sessionStorage.clear();
  if (visit) sessionStorage.setItem(VISIT, visit);
}

if (sessionStorage.getItem(VISIT) !== localStorage.getItem(VISIT)) beginVisit(localStorage.getItem(VISIT));

export const key = sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY);
export let isLeaving = false;

function follow({ visit, newKey }) {
  isLeaving = document.body.hidden = true;
  beginVisit(visit);
  if (newKey) sessionStorage.setItem(KEY, newKey);
  if (key) history.replaceState(null, "", location.pathname);
  location.reload();
}

// A key of null signs out.
export function signIn(newKey, remember = false) {
  const change = { visit: String(Math.random()), newKey };
  localStorage.setItem(VISIT, change.visit);
  if (remember) localStorage.setItem(KEY, newKey);
  else localStorage.removeItem(KEY);
  tabs.postMessage(change);
  follow(change);
}

tabs.onmessage = ({ data }) => (key && data.newKey === key ? sessionStorage.setItem(VISIT, data.visit) : follow(data));
addEventListener("pagehide", () => (isLeaving = true));
addEventListener("pageshow", (event) => event.persisted && location.reload());
