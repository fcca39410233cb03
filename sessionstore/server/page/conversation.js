// The open conversation, and what each of its controls does.

import { call, readSession, sessionPath } from "./api.js";
import { contentOf, documentOf, isEmpty, joined, NOTHING, partsOf, pictureOf } from "./content.js";
import { ask, byId, count, element } from "./dom.js";
import { drawLog, followEnd } from "./log.js";
import { attachedViews, editorView, growingView, messageView } from "./messages.js";
import { modelFields, showModel, takesPictures } from "./models.js";
import { guarded, notify } from "./notice.js";
import { eraseReadings, readAhead, unnamedReadings } from "./reading.js";
import { editSettings } from "./settings.js";
import { linkTo, list, listUnsaved, markCurrent, nameViews } from "./sidebar.js";
import { freeName, holds, storedAfter, titleOf, Turn } from "./turns.js";
import { forgetUnsent, giveBack, moveUnsent, setOnItsWay, setUnsent, unsent } from "./unsent.js";

const CARRY_OVER = "Continue in a new conversation";
const CHANGED_ELSEWHERE = "This conversation was changed elsewhere, and is now up to date.";
const blank = () => ({ id: null, name: null, messages: [], revision: 0 });

let current = blank();
const turns = new Map(); // Those under way, by the conversation's id, or by the conversation itself until it has one.
const forks = new Map(); // By the conversation's id: the number of a reply, and the words at which its prompt diverged.
const uploads = new Set(); // The files that are being attached, each with its conversation's id.
const keyOf = (session) => session.id ?? session;
const turnHere = () => turns.get(keyOf(current));

// Drawing

export function draw() {
  const { draft } = unsent(current.id);
  byId("title").replaceChildren(...nameViews(current.name ?? "New conversation"));
  byId("actions").hidden = !current.id || Boolean(turnHere());
  byId("pin").textContent = current.pinned ? "Unpin" : "Pin";
  [byId("send").ariaDisabled, byId("stop").hidden] = [Boolean(turnHere()), !turnHere()];
  if (byId("draft").value !== draft.text) byId("draft").value = draft.text;
  const coming = [...uploads].filter(({ id }) => id === current.id).map(({ file }) => element("span", { className: "quiet" }, `Opening ${file.name}…`));
  byId("attached").replaceChildren(...attachedViews(draft, changeAttached), ...coming);
  readAhead(current, turnHere() ? [] : draft.documents);
  markCurrent(current);
  drawMessages();
}

function changeAttached(left) {
  const hadDocuments = unsent(current.id).draft.documents.length;
  changeDraft(left);
  draw();
  if (!current.id && hadDocuments && left.documents?.length === 0) eraseReadings(unnamedReadings());
}

function drawUnsaved() {
  const first = [...turns.values()].filter(({ session }) => !session.id);
  listUnsaved(first.map(({ session, sent }) => ({ session, name: titleOf(sent).slice(0, 80) || "Conversation" })).reverse());
}

function drawMessages() {
  const [turn, { edit }] = [turnHere(), unsent(current.id)];
  const messages = turn?.history ?? current.messages;
  const firstReply = messages.findIndex(({ role }) => role === "assistant");
  const items = messages.map((message, index) => {
    const isLast = index === messages.length - 1;
    message.identity ??= JSON.stringify([current.id, index, message]);
    const fork = forks.get(current.id)?.index === index ? forks.get(current.id).fork : null;
    return { identity: message.identity + isLast, make: () => messageView(message, actionsOf(messages, index), index === firstReply, fork) };
  });
  if (turn) items.push({ identity: turn, make: growingView, update: (view) => view.update(turn) });
  else if (edit) items[Math.min(edit.index, items.length)] = { identity: `editor ${current.id}`, make: () => editorView(edited, editing) };
  byId("messages").ariaBusy = Boolean(turn);
  byId("messages").classList.toggle("locked", Boolean(turn || edit));
  drawLog(items);
}

function actionsOf(messages, index) {
  const [message, question] = [messages[index], messages[index - 1]];
  if (message.role === "user") return { Edit: guarded(() => beginEdit({ index, ...partsOf(message.content) })) };
  if (question?.role !== "user") return {};
  const again = { index: index - 1, ...partsOf(question.content), parts: Array.isArray(question.content) && question.content, from: null };
  const isLast = index === messages.length - 1;
  return {
    ...(isLast && message.finish_reason === "length" && { [CARRY_OVER]: guarded(() => sendInFork(again, { carries: true })) }),
    ...(isLast && { Regenerate: guarded(() => send(again)) }),
    Branch: guarded(() => fork({ keep: index + 1 }).then((forked) => forked && enter(forked))),
  };
}

// Opening

function show(session) {
  if (keyOf(session) !== keyOf(current)) {
    followEnd();
    showModel(session.offered_as);
  }
  current = session;
  history.replaceState(null, "", session.id ? linkTo(session.id) : location.pathname);
  draw();
}

async function enter(session) {
  history.pushState(null, "", linkTo(session.id));
  show(session);
  byId("draft").focus();
  await list();
}

// A session of null is a new conversation.
export function open(session) {
  show(session ?? blank());
  if (session && !session.offered_as && !byId("model").hidden) notify(`This conversation's model, ${session.model}, is not offered here. It will go on with the one that is chosen above.`);
  if (session?.outlived_delete) notify("You erased this conversation, but another board had added turns, so it is back. Erase it again to erase those too.");
  if (session) call("POST", sessionPath(session, "/load")).catch(() => null); // If it fails, the next turn loads.
}

// What was typed in a conversation that has gone comes along to a new one.
export function openInsteadOf(id) {
  if (id) moveUnsent(id, null);
  open(null);
  notify("There is no such conversation any more. Anything that you typed in it is kept here.");
}

// The page was loaded during this turn. Without a reload, this may be a copy of a tab in which it still goes on.
export async function resume(sent) {
  const [before, isReload] = [current, performance.getEntriesByType("navigation")[0].type === "reload"];
  const stored = await storedAfter(sent, { stops: isReload });
  const isHere = current === before && before.id === sent.id && !turnHere();
  setOnItsWay(sent, false);
  if (holds(stored, sent)) return isHere && take(before, stored);
  if (isHere && isReload && (!sent.id || stored?.revision === sent.revision)) return send(sent);
  giveBack(sent);
  if (sent.id && !stored) moveUnsent(sent.id, null);
  draw();
}

// Show what is now stored of a conversation, if it is still the open one.
function take(before, stored) {
  if (!stored || keyOf(before) !== keyOf(current)) return draw();
  if (before.id !== stored.id) moveUnsent(before.id, stored.id);
  current = stored;
  show(stored);
}

// Sending

export const changeDraft = (changes) => setUnsent(current.id, { draft: { ...unsent(current.id).draft, ...changes } });

let attaching = Promise.resolve();
let refused = 0;

// They keep the order in which they were given, however long each takes. One that is refused holds up no other.
export function attach(files) {
  const { id } = current;
  const own = files.map((file) => ({ id, file }));
  for (const upload of own) uploads.add(upload);
  draw();
  async function addAll() {
    const refusals = [];
    for (const upload of own) {
      const { file } = upload;
      try {
        const isPicture = /^image\/(?!svg)/.test(file.type);
        if (isPicture && !takesPictures()) throw new Error(`This model cannot see pictures, such as “${file.name}”.`);
        const part = isPicture ? { pictures: [await pictureOf(file)] } : { documents: [await documentOf(file)] };
        setUnsent(id, { draft: joined(unsent(id).draft, { ...NOTHING, ...part }) });
      } catch (error) {
        refusals.push(error);
        refused += 1;
      }
      uploads.delete(upload);
    }
    draw();
    if (refusals.length) throw Object.assign(refusals[0], { message: refusals.map(({ message }) => message).join(" ") });
  }
  const added = attaching.then(addAll);
  attaching = added.catch(() => null);
  return added;
}

export const changeSettings = () => editSettings(current).then(draw);

const drafted = () => ({ ...unsent(current.id).draft, index: current.messages.length, from: "draft" });
const edited = () => ({ ...unsent(current.id).edit, from: "edit" });

function takeOut({ from }) {
  if (from) setUnsent(current.id, from === "draft" ? { draft: NOTHING } : { edit: null });
}

// It waits for files that are on their way. The draft stays if one is refused, or if the person has gone elsewhere.
export async function sendDraft() {
  const [before, refusedBefore] = [current, refused];
  await attaching;
  if (keyOf(current) !== keyOf(before) || refused !== refusedBefore) return;
  const message = drafted();
  if (turnHere() || isEmpty(message)) return;
  takeOut(message);
  await send(message);
}

async function send(message) {
  const [before, { settings }, readings] = [current, unsent(current.id), current.id ? [] : unnamedReadings()];
  const turn = new Turn(before, message, () => {
    if (turn.isInDoubt) notify("The connection was lost. This page goes on when the server is back.");
    if (turnHere() === turn) drawMessages();
  });
  turns.set(keyOf(before), turn);
  forks.delete(before.id);
  const running = turn.run();
  followEnd();
  drawUnsaved();
  draw();
  byId("draft").focus();
  const after = await running;
  turns.delete(keyOf(before));
  if (after && !turn.isUnsaved) {
    eraseReadings(readings);
    if (turn.fork && (turn.fork.cost || message.from === "edit")) forks.set(after.id, { index: after.messages.length - 1, fork: turn.fork });
    if (before.id && unsent(before.id).settings === settings) setUnsent(before.id, { settings: {} });
  }
  take(before, after);
  list().catch(() => null).finally(drawUnsaved);
  if (turn.movedTo && after?.id !== before.id) notify(`“${turn.sent.name}” was changed elsewhere meanwhile, so this turn is kept in “${turn.movedTo}”.`);
  if (turn.warning) notify(`Not all state was saved: ${turn.warning}`);
  if (before.id && after === null) openInsteadOf(before.id);
  else if (turn.isInDoubt) notify(turn.isUnsaved ? "The server stopped before it could save this reply. Your message is kept, so you can send it again." : "");
  else if (turn.error) explain(turn.error, before, message);
}

function explain(error, session, message) {
  const isHere = session.id !== null && session.id === current.id;
  if (!session.id && error.code === "context_length_exceeded") {
    notify(`This message is too long for the model, so ${message.documents.length || message.pictures.length ? "remove something that is attached" : "shorten it"}. ${error.message}`);
  } else if (isHere && error.code === "context_length_exceeded") {
    const typed = { draft: drafted, edit: edited }[message.from] ?? (() => message);
    notify("This conversation is full. Its latest turns can come along to a new one.", CARRY_OVER, () => sendInFork(typed(), { carries: true }));
  } else if (isHere && error.code === "session_conflict") {
    notify(`${CHANGED_ELSEWHERE} Your text is kept, so you can send it again.`);
  } else throw error;
}

// Resolves to null if what is on the screen is out of date.
async function fork(settings) {
  const before = current;
  const name = await freeName(before.name.replace(/ \(\d+\)$/, ""));
  const request = { name, revision: before.revision, model: modelFields().model, system: unsent(before.id).settings.system, ...settings };
  try {
    const forked = await readSession(await call("POST", sessionPath(before, "/fork"), request));
    setUnsent(forked.id, { settings: unsent(before.id).settings });
    return forked;
  } catch (error) {
    const now = error.code === "session_conflict" && (await readSession(before));
    if (!now || now.revision === before.revision) throw error;
    take(before, now);
    notify(`${CHANGED_ELSEWHERE} No branch was made, and anything that you typed is kept.`);
    return null;
  }
}

const turnsIn = (messages) => messages.filter(({ role }) => role === "user").length;

async function sendInFork(message, { carries = false } = {}) {
  if (isEmpty(message)) return;
  const before = current;
  const keep = Math.min(message.index, before.messages.length);
  const main = document.querySelector("main");
  main.inert = true; // What is typed meanwhile would not be sent.
  const forked = await fork({ keep, room_for: carries ? contentOf(message) : null }).finally(() => (main.inert = false));
  if (!forked || keyOf(current) !== keyOf(before)) return;
  takeOut(message);
  enter({ ...forked, offered_as: modelFields().model }).catch(() => null);
  const [came, all] = [forked.messages, before.messages.slice(0, keep)].map(turnsIn);
  if (carries) notify(`${count(came)} of ${count(all)} earlier ${all === 1 ? "turn" : "turns"} came along. “${before.name}” stays as it was.`);
  await send({ ...message, index: forked.messages.length });
}

export const stop = () => turnHere()?.stop();

// Editing

function beginEdit(edit) {
  setUnsent(current.id, { edit });
  draw();
  byId("messages").querySelector("textarea").focus();
}

const editing = {
  change: (changes) => setUnsent(current.id, { edit: { ...unsent(current.id).edit, ...changes } }),
  isUnchanged: () => edited().text === partsOf(current.messages[edited().index]?.content).text,
  branch: guarded(() => sendInFork(edited())),
  replace: guarded(async () => {
    const message = edited();
    const later = current.messages.slice(message.index + 1).filter(({ role }) => role === "user").length;
    const question = `Replace this message, and drop the ${later === 1 ? "turn" : `${later} turns`} after it?`;
    if (isEmpty(message) || (later && !(await ask(question, "Replace")))) return;
    takeOut(message);
    await send({ ...message, index: Math.min(message.index, current.messages.length) });
  }),
  cancel() {
    takeOut(edited());
    draw();
    byId("draft").focus();
  },
};

async function change(fields) {
  const before = current;
  await call("PATCH", sessionPath(before), fields);
  take(before, await readSession(before));
  await list();
}

export const togglePin = () => change({ pinned: !current.pinned });

export async function rename() {
  const name = await ask("A new name for this conversation", "Rename", current.name);
  if (name) await change({ name });
}

export async function erase() {
  const doomed = current;
  if (!(await ask(`Erase “${doomed.name}” for good?`, "Erase"))) return;
  try {
    await call("DELETE", `${sessionPath(doomed)}&revision=${doomed.revision}`);
  } catch (error) {
    if (error.code !== "session_conflict") throw error;
    take(doomed, await readSession(doomed));
    return notify("This conversation was changed elsewhere, so nothing was erased. It is now up to date.");
  }
  forgetUnsent(doomed.id);
  open(null);
  await list();
}
