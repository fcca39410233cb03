// What was typed in each conversation and is not on the server yet. It outlasts a reload, but not a sign-out.
//
// draft:    { text, pictures, documents }, in the message box
// edit:     the same with its `index`, in the editor
// settings: { system, thinking }, as far as they were changed
// sent:     a message with { id, name, revision, index, from }, on its way; `from` is "draft", "edit" or null

import { joined, NOTHING } from "./content.js";
import { isLeaving, UNSENT } from "./identity.js";

const nobodys = () => ({ user: null, typed: {}, sent: [] });
let all = JSON.parse(sessionStorage.getItem(UNSENT)) ?? nobodys();

// Nothing is shown before this is called. Returns the messages that were on their way when the page was loaded.
export function claimUnsent(user) {
  if (![user, "default"].includes(all.user)) all = nobodys();
  all.user = user;
  write();
  return [...all.sent];
}

// A new conversation has the id null.
export const unsent = (id) => ({ draft: NOTHING, edit: null, settings: {}, ...all.typed[id] });

export function setUnsent(id, changes) {
  all.typed[id] = { ...all.typed[id], ...changes };
  write();
}

export function forgetUnsent(id) {
  delete all.typed[id];
  write();
}

const putBack = (id, message) => setUnsent(id, { draft: joined(message, unsent(id).draft) });

// The next new conversation begins with the settings of the last.
export function moveUnsent(id, toId) {
  const { draft, edit, settings } = unsent(id);
  for (const typed of [draft, edit].filter(Boolean)) putBack(toId, typed);
  forgetUnsent(id);
  if (id === null) setUnsent(id, { settings });
}

export function setOnItsWay(sent, isOnItsWay) {
  all.sent = [...all.sent.filter((other) => other !== sent), ...(isOnItsWay ? [sent] : [])];
  write();
}

export function giveBack({ id, from, index, text, pictures, documents }) {
  if (from === "draft") putBack(id, { text, pictures, documents });
  if (from === "edit") setUnsent(id, { edit: { index, text, pictures, documents } });
}

function write() {
  if (isLeaving) return;
  try {
    sessionStorage.setItem(UNSENT, JSON.stringify(all));
  } catch {
    // The browser allows a few megabytes, and what was typed matters more than what can be attached again.
    sessionStorage.setItem(UNSENT, JSON.stringify(all, (name, value) => (["pictures", "documents", "parts"].includes(name) ? [] : value)));
  }
}
