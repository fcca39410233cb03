// Draw one message.

import { partsOf } from "./content.js";
import { button, copyButton, count, element } from "./dom.js";

const SPEAKERS = { user: "You", assistant: "Reply", system: "System prompt", tool: "Tool result", imported: "Imported text" };
const ENDINGS = { length: "This reply was cut off because it ran out of room.", cancelled: "This reply was stopped." };
const EVICTED = "The saved state of the earlier turns had to make room for other conversations, so the model read them again. No message was lost.";
const MISSES = {
  not_stored: "The saved state of the earlier turns was not there, so the model read them again.",
  diverged: "The conversation differed from the saved one, so the model read it again from that place.",
  no_checkpoint: "This model can resume only at certain places, and the nearest lay further back.",
  other_geometry: "The saved state belongs to another model or setting, so the model read the conversation again.",
  damaged: "The saved state was damaged, so the model read the conversation again.",
};

const paragraph = (text) => element("p", { className: "plain", dir: "auto" }, text);
const folded = (kind, title, ...children) => element("details", { className: kind }, element("summary", {}, title), ...children);
const pictureView = (src) => element("img", { src, alt: "Attached picture" });
const documentView = ({ name, text }) => folded("aside document", String(name || "A document"), paragraph(text));

// `change` gets the pictures or the documents that are left after one is removed.
export function attachedViews(message, change) {
  const removable = (kind, label, view, at) => {
    const remove = button("×", () => change({ [kind]: message[kind].toSpliced(at, 1) }));
    return element("span", { className: kind }, view, Object.assign(remove, { ariaLabel: `Remove ${label}` }));
  };
  return [
    ...message.documents.map(({ name }, at) => removable("documents", name, element("bdi", {}, name || "A document"), at)),
    ...message.pictures.map((url, at) => removable("pictures", "the picture", pictureView(url), at)),
  ];
}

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

function forkView({ before, stored, new: now }) {
  const line = (label, words) => element("p", { className: "plain" }, `${label}: …${before}`, element("mark", {}, words), "…");
  return element("div", { className: "fork" }, stored !== null && line("Saved", stored), line("Now", now));
}

// `fork` is known only to the tab that saw the reply being made.
function cacheView(cache, isFirstReply, fork) {
  const reused = `${count(cache.cached_tokens)} tokens reused${cache.cached_tokens ? ` from ${cache.source}` : ""}`;
  const wait = cache.first_token_ms;
  const first = !Number.isFinite(wait) ? "" : ` · first token in ${wait < 1000 ? `${Math.round(wait)} ms` : `${(wait / 1000).toFixed(1)} s`}`;
  const dropped = cache.dropped_messages > 0 ? ` · ${count(cache.dropped_messages)} old messages left out` : "";
  const line = `${reused} · ${count(cache.computed_tokens)} computed${first}${dropped}`;
  const isNew = isFirstReply && cache.reason === "not_stored" && !cache.evicted_tokens;
  if (!fork && (cache.healthy !== false || isNew)) return element("span", { className: "cache quiet" }, line);
  const why = cache.evicted_tokens ? EVICTED : (MISSES[cache.reason] ?? "");
  const view = folded("cache quiet", `${line} · ${cache.evicted_tokens ? "its saved state was evicted" : "why?"}`, fork && forkView(fork), paragraph(`${why} In detail: ${cache.detail}.`));
  return Object.assign(view, { open: Boolean(fork) });
}

function callView(call) {
  const { name, arguments: given } = call?.function ?? {};
  return folded("aside", `Tool call: ${name}`, element("pre", {}, typeof given === "string" ? given : JSON.stringify(given)));
}

// `actions` maps the label of each button that changes the conversation to what it does.
export function messageView(message, actions, isFirstReply, fork) {
  const { role, html, cache, reasoning_content: thought, tool_calls: calls } = message;
  const { text, pictures, documents } = partsOf(message.content);
  const said = element("div", { className: "body" }, ...documents.map(documentView), ...pictures.map(pictureView), ...(html ? blocksOf(html) : [text && paragraph(text)]));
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
      [cache?.computed_tokens, cache?.cached_tokens].every(Number.isInteger) && cacheView(cache, isFirstReply, fork),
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
  const latest = element("p", { className: "latest-thought quiet", dir: "auto", ariaHidden: true });
  let drawn = "";
  function update({ progress, reasoning_content: thoughtSoFar, html, thinksSince }) {
    const isThinking = thoughtSoFar && !html;
    const effort = isThinking && `${count(thoughtSoFar.length)} characters in ${Math.round((Date.now() - thinksSince) / 1000)} s`;
    thinking.firstChild.textContent = isThinking ? `Thinking: ${effort}` : "Thinking";
    latest.textContent = isThinking ? `…${[...thoughtSoFar.slice(-120)].slice(-60).join("")}` : "";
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
  return element("article", { className: "assistant", ariaLabel: "Reply", update }, waiting, thinking, latest, said);
}

export function editorView(edited, { change, replace, branch, cancel, isUnchanged }) {
  const area = element("textarea", { value: edited().text, ariaLabel: "Edited message", dir: "auto", oninput: () => change({ text: area.value }) });
  const attached = element("div", { className: "attached" });
  const drawAttached = () => attached.replaceChildren(...attachedViews(edited(), (left) => (change(left), drawAttached())));
  drawAttached();
  const buttons = [button("Send as a branch", branch), button("Replace from here", replace), button("Cancel", cancel)];
  buttons[0].className = "primary";
  area.onkeydown = (event) => event.key === "Escape" && isUnchanged() && cancel();
  return element("article", { className: "editor" }, attached, area, element("div", { className: "buttons" }, ...buttons));
}
