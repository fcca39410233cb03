// The page's state, and what each control does to it.

import { call, key, sessionPath, setKey, stream } from "./api.js";
import { ask, byId, element } from "./dom.js";
import { editorView, messageView, waitingView } from "./messages.js";
import { showStorage } from "./storage.js";

const NAME_LENGTH = 40;
const PAGE = 50;
const USUAL_SAMPLING = { temperature: 0.6, top_p: 0.9 };
const blank = () => ({ name: null, messages: [], revision: 0 });

let sessions = [];
let nextPage = null;
let sampling = USUAL_SAMPLING;
let current = blank();
let reply = null; // while one is made: { name, history, message, progress }

// Every control goes through this, so that no failure is silent.
const guarded = (action) => async (event) => {
  if (event?.type === "submit") event.preventDefault();
  byId("notice").textContent = "";
  try {
    await action();
  } catch (error) {
    if (error.code === "invalid_api_key") showSignIn(key() ? "This key is not valid." : "");
    else byId(byId("sign-in").hidden ? "notice" : "sign-in-error").textContent = error.message;
  }
};

function showSignIn(why) {
  setKey(null);
  [byId("app").hidden, byId("sign-in").hidden] = [true, false];
  byId("sign-in-error").textContent = why;
  byId("key").focus();
}

function showMenu(open) {
  document.body.classList.toggle("menu-open", open);
  byId("menu").ariaExpanded = open;
}

const isReplyingHere = () => reply !== null && reply.name === current.name;
const replyView = () => (Object.values(reply.message).some(Boolean) ? messageView({ role: "assistant", ...reply.message }) : waitingView(reply.progress));

function actionsOf(message, index) {
  if (reply) return {};
  if (message.role === "user") return { Edit: () => edit(index) };
  const question = current.messages[index - 1];
  if (message.role !== "assistant" || question?.role !== "user") return {};
  const isLast = index === current.messages.length - 1;
  return { ...(isLast && { Regenerate: guarded(() => send(question.content, index - 1)) }), Branch: guarded(() => branch(index + 1)) };
}

function draw() {
  const links = sessions.map(({ name }) =>
    element("li", {}, element("a", { href: `#${encodeURIComponent(name)}`, ariaCurrent: name === current.name ? "page" : null }, name)),
  );
  byId("conversations").replaceChildren(...links);
  byId("more").hidden = nextPage === null;
  byId("title").textContent = current.name ?? "New conversation";
  byId("actions").hidden = !current.revision || isReplyingHere();
  byId("pin").textContent = current.pinned ? "Unpin" : "Pin";
  [byId("send").hidden, byId("stop").hidden] = [reply !== null, reply === null];
  const messages = isReplyingHere() ? reply.history : current.messages;
  const views = messages.map((message, index) => messageView(message, actionsOf(message, index)));
  byId("messages").replaceChildren(...views, ...(isReplyingHere() ? [replyView()] : []));
  byId("messages").ariaBusy = isReplyingHere();
  byId("messages").scrollTop = byId("messages").scrollHeight;
}

function drawReply() {
  if (!isReplyingHere()) return;
  const log = byId("messages");
  const wasAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  log.lastChild.replaceWith(replyView());
  if (wasAtEnd) log.scrollTop = log.scrollHeight;
}

const stored = (name) => call("GET", sessionPath(name)).catch((error) => (error.code === "session_not_found" ? null : Promise.reject(error)));

// The list shows the latest conversations, and the older ones a page at a time.
async function list(after) {
  const page = await call("GET", `v1/sessions?limit=${PAGE}${after ? `&after=${after}` : ""}`);
  [sessions, nextPage] = [[...(after ? sessions : []), ...page.data], page.next];
  byId("user").textContent = page.user;
}

async function open(name, { isListed = false } = {}) {
  if (!isListed) await list();
  current = (name && (await stored(name))) || { ...blank(), name: name === reply?.name ? name : null };
  history.replaceState(null, "", current.name === null ? location.pathname : `#${encodeURIComponent(name)}`);
  draw();
}

async function freeName(text) {
  const stem = [...text.toWellFormed().replace(/[\s\p{Cc}]+/gu, " ").trim()].slice(0, NAME_LENGTH).join("").trim() || "Conversation";
  for (let number = 1; ; number++) {
    const name = number === 1 ? stem : `${stem} (${number})`;
    const isListed = sessions.some((session) => session.name === name);
    if (!isListed && (nextPage === null || !(await stored(name)))) return name;
  }
}

async function send(content, keep) {
  reply = { name: current.name, history: [...current.messages.slice(0, keep), { role: "user", content }], message: {} };
  draw();
  byId("draft").focus();
  let isAnswered = false;
  try {
    const asked = current;
    const name = (reply.name = asked.name ??= await freeName(content));
    draw();
    const request = { content, keep, revision: asked.revision, ...sampling };
    for await (const chunk of stream(sessionPath(name, "/messages"), request)) {
      for (const field of ["reasoning_content", "content"]) {
        reply.message[field] = (reply.message[field] ?? "") + (chunk.choices[0].delta[field] ?? "");
      }
      reply.progress = chunk.prompt_progress ?? reply.progress;
      if (chunk.cache?.warning) byId("notice").textContent = `Not all state was saved: ${chunk.cache.warning}`;
      drawReply();
    }
    isAnswered = Object.values(reply.message).some(Boolean);
  } catch (error) {
    if (error.code === "context_length_exceeded") error.message += ". Branch from an earlier reply, or start a new conversation.";
    throw error;
  } finally {
    if (!isAnswered) byId("draft").value ||= content; // nothing typed is lost
    reply = null;
    await open(current.name).catch(draw);
  }
}

async function branch(keep) {
  const name = await freeName(current.name.replace(/ \(\d+\)$/, ""));
  await call("POST", sessionPath(current.name, "/fork"), { name, keep });
  await open(name);
  byId("draft").focus();
}

function edit(index) {
  const editor = editorView(current.messages[index].content, {
    replace: (text) => guarded(() => send(text, index))(),
    branch: (text) => guarded(() => branch(index).then(() => send(text)))(),
    cancel: () => (draw(), byId("draft").focus()),
  });
  byId("messages").children[index].replaceWith(editor);
  editor.querySelector("textarea").focus();
}

async function enter() {
  try {
    await list();
    sampling = { ...USUAL_SAMPLING, ...(await call("GET", "v1/models")).data[0].sampling_defaults };
  } catch (error) {
    byId("app").hidden = !byId("sign-in").hidden;
    throw error;
  }
  [byId("app").hidden, byId("sign-in").hidden, byId("sign-out").hidden] = [false, true, !key()];
  await openLinked();
}

async function openLinked() {
  showMenu(false);
  await open(decodeURIComponent(location.hash.slice(1)), { isListed: true });
  byId("draft").focus();
}

const clicks = {
  async new() {
    history.pushState(null, "", location.pathname);
    await openLinked();
  },
  more: () => list(nextPage).then(draw),
  menu: () => showMenu(!document.body.classList.contains("menu-open")),
  stop: () => call("POST", sessionPath(reply.name, "/stop")),
  pin: () => call("PATCH", sessionPath(current.name), { pinned: !current.pinned }).then(({ name }) => open(name)),
  async rename() {
    const name = await ask("A new name for this conversation", "Rename", current.name);
    if (name) await call("PATCH", sessionPath(current.name), { name }).then(() => open(name));
  },
  async delete() {
    if (await ask(`Erase “${current.name}” for good?`, "Erase")) await call("DELETE", sessionPath(current.name)).then(() => open(null));
  },
  "show-storage": showStorage,
  "sign-out"() {
    setKey(null);
    location.replace(location.pathname);
  },
};
for (const [id, action] of Object.entries(clicks)) byId(id).onclick = guarded(action);

byId("sign-in").onsubmit = guarded(async () => {
  setKey(byId("key").value.trim(), byId("remember").checked);
  byId("key").value = "";
  await enter();
});
byId("composer").onsubmit = guarded(async () => {
  const content = byId("draft").value;
  if (reply || !content.trim()) return;
  byId("draft").value = "";
  await send(content);
});
byId("draft").onkeydown = (event) => {
  if (event.key === "Escape" && reply) byId("stop").click();
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    byId("composer").requestSubmit();
  }
};
byId("conversations").onclick = () => showMenu(false);
window.onhashchange = guarded(openLinked);
guarded(enter)();
