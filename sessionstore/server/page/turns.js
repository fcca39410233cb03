// Send a message and gather its reply. Whatever happens, the message ends up stored or back where it was typed.

import { call, pause, readSession, RETRY_MS, sessionPath, stream } from "./api.js";
import { contentOf, partsOf } from "./content.js";
import { stopReading } from "./reading.js";
import { requestFields, systemMessages } from "./settings.js";
import { giveBack, setOnItsWay } from "./unsent.js";

const NAME_LENGTH = 40;
const RENDER_PAUSE_MS = 150;
const RENDER_SHARE = 10; // The server waits this many times as long as it renders, since the model needs its cores.

export async function freeName(text) {
  const plain = text.toWellFormed().replace(/[\s\p{Cc}]+/gu, " ").replace(/^\s*resp_api_/, "resp api ");
  const stem = [...plain.trim()].slice(0, NAME_LENGTH).join("").trim() || "Conversation";
  for (let number = 1; ; number++) {
    const name = number === 1 ? stem : `${stem} (${number})`;
    if (!(await readSession({ name }))) return name;
  }
}

export const titleOf = ({ text, documents }) => text.trim() || documents[0]?.name || "";

// The turn may have added or removed the system prompt.
export function holds(session, { revision, index, systems, text }) {
  const message = session?.messages[index - systems + systemMessages(session)];
  return message?.role === "user" && session.revision !== revision && partsOf(message.content).text === text;
}

// Only the server knows what became of a turn that lost its connection, so this asks until it answers.
export async function storedAfter(sent, { stops }) {
  while (sent.name) {
    try {
      if (stops) await call("POST", sessionPath({ name: sent.name }, "/stop"));
      return await readSession(sent);
    } catch (error) {
      if (error.code !== "lost") throw error;
      await pause(RETRY_MS);
    }
  }
  return null;
}

export class Turn {
  content = "";
  reasoning_content = "";
  html = "";
  progress = null;
  warning = null;
  movedTo = null; // The name under which it was saved, if the conversation was changed elsewhere meanwhile.
  error = null;
  isInDoubt = false;
  isUnsaved = false;
  fork = null; // The words at which it left the saved conversation. They are shown, and never stored.
  thinksSince = null;
  #fields;
  #wasAccepted = false;
  #isRendering = false;
  #hasEnded = false;

  // `message` is { index, text, pictures, documents, from }, and takes the place of the session's messages from that index on.
  constructor(session, message, onChange) {
    Object.assign(this, { session, onChange });
    this.#fields = requestFields(session);
    this.sent = { ...message, id: session.id, name: session.name, revision: session.revision, systems: systemMessages(session) };
    this.history = [...session.messages.slice(0, message.index), { role: "user", content: contentOf(message) }];
  }

  // Resolves to the session as it is stored afterwards, to null if there is none, or to undefined if that is not known.
  async run() {
    const { sent } = this;
    setOnItsWay(sent, true);
    await stopReading();
    await this.#ask().catch((error) => (this.error = error));
    this.#hasEnded = true;
    this.isInDoubt = this.#wasAccepted && ["lost", "shutting_down"].includes(this.error?.code);
    this.onChange();
    const after = await (this.isInDoubt || !sent.name ? storedAfter(sent, { stops: true }) : readSession(this.movedTo ? { name: this.movedTo } : sent)).catch(() => undefined);
    const hasReply = !this.error && (this.content || this.reasoning_content);
    setOnItsWay(sent, false);
    this.isUnsaved = !hasReply && (this.error?.code === "session_conflict" || !holds(after, sent));
    if (this.isUnsaved) giveBack(sent);
    return after;
  }

  stop() {
    return this.sent.name && call("POST", sessionPath({ name: this.sent.name }, "/stop"));
  }

  async #ask() {
    const { id, revision } = this.session;
    if (!id) this.sent.name = await freeName(titleOf(this.sent));
    setOnItsWay(this.sent, true);
    const request = { content: contentOf(this.sent), keep: this.sent.index, revision, ...this.#fields };
    try {
      for await (const chunk of stream(sessionPath({ id, name: this.sent.name }, "/messages"), request)) this.#take(chunk);
    } catch (error) {
      const lostItsName = !id && error.code === "session_conflict" && !this.content && (await readSession(this.sent));
      if (!lostItsName) throw error;
      await this.#ask();
    }
  }

  #take({ choices: [{ delta }], prompt_progress: progress, cache, session }) {
    if (session && session !== this.sent.name) this.movedTo = session;
    this.#wasAccepted = true;
    this.content += delta.content ?? "";
    this.reasoning_content += delta.reasoning_content ?? "";
    this.progress = progress ?? this.progress;
    this.warning = cache?.warning;
    this.fork = cache?.fork;
    if (delta.reasoning_content) this.thinksSince ??= Date.now();
    if (delta.content && !this.#isRendering) this.#render();
    else if (!delta.content) this.onChange();
  }

  async #render() {
    this.#isRendering = true;
    for (let text = ""; text !== this.content && !this.#hasEnded; ) {
      const began = performance.now();
      text = this.content;
      this.html = (await call("POST", "v1/markdown", { text }).catch(() => this)).html;
      this.onChange();
      await pause(Math.min(1000, Math.max(RENDER_PAUSE_MS, RENDER_SHARE * (performance.now() - began))));
    }
    this.#isRendering = false;
  }
}
