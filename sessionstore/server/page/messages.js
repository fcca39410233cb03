// Draw one message.

import { button, count, element } from "./dom.js";
import { markdown } from "./markdown.js";

const SPEAKERS = { user: "You", assistant: "Reply", system: "System prompt", imported: "Imported text" };

function cacheLine(cache) {
  const reused = `${count(cache.cached_tokens)} tokens reused${cache.cached_tokens ? ` from ${cache.source}` : ""}`;
  const wait = cache.first_token_ms;
  const first = wait === null ? "" : ` · first token in ${wait < 1000 ? `${Math.round(wait)} ms` : `${(wait / 1000).toFixed(1)} s`}`;
  return element("span", { className: "cache quiet", title: cache.detail }, `${reused} · ${count(cache.computed_tokens)} computed${first}`);
}

function body({ role, content, reasoning_content: thought }) {
  const text = typeof content === "string" ? content : JSON.stringify(content ?? "");
  if (role !== "assistant") return [element("p", {}, text)];
  const thinking = thought && element("details", { open: !text }, element("summary", {}, "Thinking"), element("p", {}, thought));
  return [thinking, ...markdown(text)];
}

// `actions` maps each button's label to what it does.
export function messageView(message, actions = {}) {
  const buttons = Object.entries(actions).map(([label, action]) => button(label, action));
  return element(
    "article",
    { className: ["user", "assistant"].includes(message.role) ? message.role : "other", ariaLabel: SPEAKERS[message.role] ?? message.role },
    element("div", { className: "body" }, ...body(message)),
    element("footer", {}, Number.isInteger(message.cache?.computed_tokens) && cacheLine(message.cache), ...buttons),
  );
}

export function waitingView(progress) {
  const [value, max] = progress ? [progress.processed - progress.cache, progress.total - progress.cache] : [];
  const bar = element("progress", progress ? { value, max } : {});
  const text = progress ? `Reading the prompt: ${count(value)} of ${count(max)} tokens` : "Waiting for the model";
  return element("article", { className: "assistant" }, element("label", { className: "waiting quiet" }, bar, text));
}

export function editorView(text, { replace, branch, cancel }) {
  const area = element("textarea", { value: text, ariaLabel: "Edited message" });
  const withText = (action) => () => area.value.trim() && action(area.value);
  const buttons = [button("Send as a branch", withText(branch)), button("Replace from here", withText(replace)), button("Cancel", cancel)];
  buttons[0].className = "primary";
  area.onkeydown = (event) => event.key === "Escape" && cancel();
  return element("article", { className: "editor" }, area, element("div", { className: "buttons" }, ...buttons));
}
