// The server's routes. Paths are relative, so the page also works under a proxy's prefix.

import { key } from "./identity.js";

export const RETRY_MS = 2000;
export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

// The server's own sentence follows these, for whoever runs it.
const PLAINLY = {
  queue_full: "The server is busy. Try again in a moment.",
  store_full: "There is no more room to save this. Delete a conversation, or ask whoever runs the server.",
  store_error: "The server could not read or write its disk.",
  backend_unreachable: "The model has stopped. Try again in a moment.",
  backend_error: "The model refused this message.",
  model_failed: "This model could not be loaded. Choose another, or try again later.",
  out_of_memory: "The server has run out of memory. Try again in a moment.",
  body_too_large: "This message is too large. Remove a picture or a document.",
  upload_timeout: "The connection was too slow to send this.",
  internal_error: "Something went wrong on the server.",
};

function failure(text, code) {
  const own = text.replace(/^the request exceeds the available context size: /, "").replace(/(?<!\.)$/, ".");
  // It may begin with the name of a file.
  const sentence = own.replace(/^[a-z](?=[a-z]* )/, (letter) => letter.toUpperCase());
  return Object.assign(new Error(Object.hasOwn(PLAINLY, code) ? `${PLAINLY[code]} In detail: ${own}` : sentence), { code });
}

const lost = () => failure("The server does not answer. Finished turns are saved; try again when it is back.", "lost");

async function send(method, path, body, { withKey = key, signal } = {}) {
  const headers = { "Content-Type": "application/json" };
  if (withKey) headers.Authorization = `Bearer ${encodeURI(withKey)}`;
  const response = await fetch(path, { method, headers, body: body && JSON.stringify(body), signal }).catch(() => null);
  if (response?.ok) return response;
  const error = (await response?.json().catch(() => null))?.error;
  throw error ? failure(error.message, error.code) : lost();
}

export async function call(...request) {
  const response = await send(...request);
  return response.status === 204 ? null : response.json().catch(() => Promise.reject(lost()));
}

// A session is known by its id, which a rename leaves alone, or by its name until it is first saved.
export function sessionPath({ id, name }, action = "") {
  return `v1/sessions/-${action}?${id ? `id=${id}` : `name=${encodeURIComponent(name)}`}`;
}

// Resolves to null if there is no such session.
export function readSession(which) {
  const isMissing = (error) => ["session_not_found", "invalid_value"].includes(error.code);
  return call("GET", `${sessionPath(which)}&html=true`).catch((error) => (isMissing(error) ? null : Promise.reject(error)));
}

export async function* stream(path, body, signal) {
  const response = await send("POST", path, { ...body, stream: true, return_progress: true }, { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw lost();
    const events = (pending + value).split("\n\n");
    pending = events.pop();
    for (const event of events.filter((text) => text.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw failure(chunk.error.message, chunk.error.code);
      yield chunk;
    }
  }
}
