// Have the model read the documents of a message while its words are still being typed.

import { call, pause, RETRY_MS, sessionPath, stream } from "./api.js";
import { contentOf, NOTHING } from "./content.js";
import { byId, count } from "./dom.js";
import { requestFields } from "./settings.js";

// Until it is first saved, a conversation has no name. So each reading's state waits under one of its own, by which it is erased.
const unnamed = new Set();
let reading = null;

function newUnnamed() {
  const session = { name: `unsent ${Math.random()}` };
  unnamed.add(session);
  return session;
}

function show(text, progress = null) {
  byId("reading").hidden = !text;
  byId("reading-text").textContent = text;
  Object.assign(byId("reading-bar"), { hidden: !progress }, progress && { max: progress.total, value: progress.processed });
}

// It is called at each change, and starts afresh only if the model would get something else.
export function readAhead(session, documents) {
  const request = { content: contentOf({ ...NOTHING, documents }), revision: session.revision, unsent: true, ...requestFields(session) };
  const identity = documents.length ? JSON.stringify([session.id, request]) : null;
  if (identity === (reading?.identity ?? null)) return;
  reading?.stopper.abort();
  reading = identity && { identity, session: session.id ? session : newUnnamed(), stopper: new AbortController() };
  show(identity ? "Waiting for the model" : "");
  if (reading) read(reading, request);
}

// Resolves once what has been read is saved, so that the message finds it.
export async function stopReading() {
  const stopped = reading;
  reading = null;
  show("");
  stopped?.stopper.abort();
  if (unnamed.has(stopped?.session)) await call("POST", sessionPath(stopped.session, "/stop")).catch(() => null);
}

export const unnamedReadings = () => [...unnamed];

// What a later reading or a conversation holds too stays.
export function eraseReadings(sessions) {
  for (const session of sessions.filter((each) => unnamed.delete(each))) call("DELETE", `${sessionPath(session)}&revision=0`).catch(() => null);
}

// The server stops it for anyone who is waiting for a reply, and it then goes on from there.
async function read({ session, stopper: { signal } }, request) {
  while (!signal.aborted) {
    try {
      for await (const { choices, prompt_progress: progress, cache } of stream(sessionPath(session, "/messages"), request, signal)) {
        if (signal.aborted) return;
        if (progress) show(`Reading: ${count(progress.processed)} of ${count(progress.total)} tokens`, progress);
        if (!cache || choices[0].finish_reason === "cancelled") continue;
        if (!session.id) eraseReadings(unnamedReadings().filter((other) => other !== session));
        return show(`Ready: ${count(cache.cached_tokens + cache.computed_tokens)} tokens read`);
      }
      if (!signal.aborted) byId("reading-text").textContent = "Waiting for other replies to end";
    } catch (error) {
      if (signal.aborted) return;
      if (error.code === "context_length_exceeded") return show(`This is too long for the model${session.id ? ", beside the conversation so far" : ""}. ${error.message}`);
      if (!["lost", "cancelled", "queue_full", "shutting_down"].includes(error.code)) return show("It will be read when you send it.");
      await pause(RETRY_MS);
    }
  }
}
