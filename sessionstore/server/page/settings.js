// A conversation's system prompt, and whether its model thinks. A change goes to the server with the next message.

import { partsOf } from "./content.js";
import { byId } from "./dom.js";
import { modelFields } from "./models.js";
import { setUnsent, unsent } from "./unsent.js";

const THINKING = { "": null, on: true, off: false };

export const systemMessages = ({ messages }) => Number(messages[0]?.role === "system");
const storedSystem = (session) => (systemMessages(session) ? partsOf(session.messages[0].content).text : "");

// The fields that a request in this conversation has beside its message.
export function requestFields(session, { system, thinking } = unsent(session.id).settings) {
  return { ...modelFields(), system, chat_template_kwargs: thinking === undefined ? undefined : { enable_thinking: thinking } };
}

// Resolves once the person has closed the dialog.
export function editSettings(session) {
  const [dialog, stored] = [byId("settings"), { system: storedSystem(session), thinking: session.thinking ?? null }];
  const shown = { ...stored, ...unsent(session.id).settings };
  byId("system").value = shown.system;
  byId("thinking").value = Object.keys(THINKING).find((word) => THINKING[word] === shown.thinking) ?? "";
  byId("thinking").options[0].disabled = stored.thinking !== null; // A conversation remembers its choice.
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      const chosen = { system: byId("system").value.trim(), thinking: THINKING[byId("thinking").value] };
      const changed = Object.entries(chosen).filter(([name, value]) => value !== (stored[name]?.trim?.() ?? stored[name]));
      if (dialog.returnValue) setUnsent(session.id, { settings: Object.fromEntries(changed) });
      resolve();
    };
  });
}
