// Draw one message.

import { partsOf } from "./content.js";
import { button, copyButton, count, element } from "./dom.js";

const SPEAKERS = { user: "You", assistant: "Reply", system: "System prompt", tool: "Tool result", imported: "Imported text" };
const ENDINGS = { length: "This reply was cut off because it ran out of room.", cancelled: "This reply was stopped." };
const MISSES = {
  not_stored: "The saved state of the earlier turns was not there, so the model read them again.",
  diverged: "The conversation differed from the saved one, so the model read it again from that place.",
  no_checkpoint: "This model can resume only at certain places, and the nearest lay further back.",
  other_geometry: "The saved state belongs to another model or setting, so the model read the conversation again.",
  damaged: "The saved state was damaged, so the model read the conversation again.",
};

const paragraph = (text) => element("p", { className: "plain", dir: "auto" }, text);
const folded = (kind, title, ...children) => element("details", { className: kind }, element("summary", {}, title), ...children);
export const pictureView = (src) => element("img", { src, alt: "Attached picture" });

// `html` comes from the server, which has rendered and cleaned it. No other string is ever parsed as HTML.
function blocksOf(html) {
  return [...element("template", { innerHTML: html }).content.children].map((block) => {
    block.dir = block.matches("pre") ? "ltr" : "auto";
    const holder = element("div", {}, block);
    for (const code of holder.querySelectorAll("pre")) {
      const frame = element("div", { className: "code" }, copyButton("Copy code", () => code.textContent));
      code.replaceWith(frame);
      frame.append(code);
    }
    return holder.firstChild;
  });
}

function cacheView(cache, isFirstReply) {
  const reused = `${count(cache.cached_tokens)} tokens reused${cache.cached_tokens ? ` from ${cache.source}` : ""}`;
  const wait = cache.first_token_ms;
  const first = !Number.isFinite(wait) ? "" : ` · first token in ${wait < 1000 ? `${Math.round(wait)} ms` : `${(wait / 1000).toFixed(1)} s`}`;
  const dropped = cache.dropped_messages > 0 ? ` · ${count(cache.dropped_messages)} old messages left out` : "";
  const line = `${reused} · ${count(cache.computed_tokens)} computed${first}${dropped}`;
  const isNew = isFirstReply && ["not_stored", "diverged"].includes(cache.reason);
  if (cache.healthy !== false || isNew) return element("span", { className: "cache quiet" }, line);
  return folded("cache quiet", `${line} · why?`, paragraph(`${MISSES[cache.reason] ?? ""} In detail: ${cache.detail}.`));
}

function callView(call) {
  const { name, arguments: given } = call?.function ?? {};
  return folded("aside", `Tool call: ${name}`, element("pre", {}, typeof given === "string" ? given : JSON.stringify(given)));
}

// `actions` maps the label of each button that changes the conversation to what it does.
export function messageView(message, actions, isFirstReply) {
  const { role, html, cache, reasoning_content: thought, tool_calls: calls } = message;
  const { text, pictures } = partsOf(message.content);
  const said = element("div", { className: "body" }, ...pictures.map(pictureView), ...(html ? blocksOf(html) : [text && paragraph(text)]));
  const speaker = Object.hasOwn(SPEAKERS, role) ? SPEAKERS[role] : role;
  if (!["user", "assistant"].includes(role)) return element("article", { ariaLabel: speaker }, folded("aside", speaker, said));
  const buttons = Object.entries(actions).map(([label, action]) => Object.assign(button(label, action), { className: "change" }));
  return element(
    "article",
    { className: role, ariaLabel: speaker },
    thought && folded("aside", "Thinking", paragraph(thought)),
    said,
    ...(Array.isArray(calls) ? calls.map(callView) : []),
    ENDINGS[message.finish_reason] && element("p", { className: `ending ${message.finish_reason}` }, ENDINGS[message.finish_reason]),
    element(
      "footer",
      {},
      [cache?.computed_tokens, cache?.cached_tokens].every(Number.isInteger) && cacheView(cache, isFirstReply),
      role === "assistant" && text && copyButton("Copy", () => text),
      ...buttons,
    ),
  );
}

// Its `update` changes only what is new, so that the rest can be selected and unfolded while the reply grows.
export function growingView() {
  const [bar, label, thought] = [element("progress"), element("span"), paragraph("")];
  const waiting = element("label", { className: "waiting quiet" }, bar, label);
  const [thinking, said] = [folded("aside", "Thinking", thought), element("div", { className: "body" })];
  let drawn = "";
  function update({ progress, reasoning_content: thoughtSoFar, html }) {
    [waiting.hidden, thinking.hidden] = [Boolean(thoughtSoFar || html), !thoughtSoFar];
    if (progress) Object.assign(bar, { max: progress.total - progress.cache, value: progress.processed - progress.cache });
    label.textContent = progress ? `Reading the prompt: ${count(bar.value)} of ${count(bar.max)} tokens` : "Waiting for the model";
    thought.textContent = thoughtSoFar;
    if (html === drawn) return;
    const blocks = blocksOf((drawn = html));
    const kept = blocks.findIndex((block, at) => !block.isEqualNode(said.children[at]));
    if (kept < 0) return;
    for (const stale of [...said.children].slice(kept)) stale.remove();
    said.append(...blocks.slice(kept));
  }
  return element("article", { className: "assistant", ariaLabel: "Reply", update }, waiting, thinking, said);
}

export function editorView(text, { change, replace, branch, cancel, isUnchanged }) {
  const area = element("textarea", { value: text, ariaLabel: "Edited message", dir: "auto", oninput: () => change(area.value) });
  const buttons = [button("Send as a branch", branch), button("Replace from here", replace), button("Cancel", cancel)];
  buttons[0].className = "primary";
  area.onkeydown = (event) => event.key === "Escape" && isUnchanged() && cancel();
  return element("article", { className: "editor" }, area, element("div", { className: "buttons" }, ...buttons));
}
