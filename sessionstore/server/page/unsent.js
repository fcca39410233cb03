// What was typed in each conversation and is not on the server yet. It outlasts a reload, but not a sign-out.
//
// draft: { text, pictures }, in the message box
// edit:  { index, text, pictures }, in the editor
// sent:  { id, name, revision, index, text, pictures, from }, on its way; `from` is "draft", "edit" or null

import { isLeaving } from "./identity.js";

const ITEM = "sessionstore-unsent";
const all = JSON.parse(sessionStorage.getItem(ITEM)) ?? { typed: {}, sent: [] };

export const sentBeforeLoad = [...all.sent];

// A new conversation has the id null.
export const unsent = (id) => ({ draft: { text: "", pictures: [] }, edit: null, ...all.typed[id] });

export function setUnsent(id, changes) {
  all.typed[id] = { ...all.typed[id], ...changes };
  write();
}

export function forgetUnsent(id) {
  delete all.typed[id];
  write();
}

export function addToDraft(id, { text, pictures }) {
  const { draft } = unsent(id);
  setUnsent(id, { draft: { text: [text, draft.text].filter(Boolean).join("\n\n"), pictures: [...pictures, ...draft.pictures] } });
}

export function moveUnsent(id, toId) {
  const { draft, edit } = unsent(id);
  for (const typed of [draft, edit].filter(Boolean)) addToDraft(toId, typed);
  forgetUnsent(id);
}

export function setOnItsWay(sent, isOnItsWay) {
  all.sent = [...all.sent.filter((other) => other !== sent), ...(isOnItsWay ? [sent] : [])];
  write();
}

export function giveBack({ id, from, index, text, pictures }) {
  if (from === "draft") addToDraft(id, { text, pictures });
  if (from === "edit") setUnsent(id, { edit: { index, text, pictures } });
}

function write() {
  if (isLeaving) return;
  try {
    sessionStorage.setItem(ITEM, JSON.stringify(all));
  } catch {
    // The browser allows a few megabytes, and the words matter more than the pictures.
    sessionStorage.setItem(ITEM, JSON.stringify(all, (name, value) => (name === "pictures" ? [] : value)));
  }
}
