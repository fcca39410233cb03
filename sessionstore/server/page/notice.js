// Tell the person what went wrong, and what they can do about it.

import { button, byId } from "./dom.js";
import { key, signIn, wasRefused } from "./identity.js";

export function notify(text = "", label = "", action = null) {
  byId("notice").replaceChildren(text, ...(action ? [button(label, guarded(action))] : []));
}

export function report(error) {
  if (error.code !== "invalid_api_key") return notify(error.message);
  if (key) return signIn(null, { isRefused: true });
  if (wasRefused) byId("sign-in-error").textContent = "Your key is no longer valid. Sign in with your new one, and what you typed will still be there.";
  [byId("app").hidden, byId("sign-in").hidden] = [true, false];
  byId("key").focus();
}

// Every control goes through this, so that no failure is silent and a double click counts once.
export function guarded(action) {
  return async (event) => {
    if (event?.type === "submit") event.preventDefault();
    if (event?.detail > 1) return;
    notify();
    try {
      await action();
    } catch (error) {
      report(error);
    }
  };
}
