// The server's routes. Paths are relative, so the page also works under a proxy's prefix.

const KEY = "sessionstore-key";

export const key = () => sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY);

export function setKey(value, remember) {
  sessionStorage.removeItem(KEY);
  localStorage.removeItem(KEY);
  if (value) (remember ? localStorage : sessionStorage).setItem(KEY, value);
}

const failure = (message, code) => Object.assign(new Error(message), { code });
const lost = () => failure("The server does not answer. Finished turns are saved; try again when it is back.", "lost");

async function send(method, path, body) {
  const headers = { "Content-Type": "application/json" };
  if (key()) headers.Authorization = `Bearer ${encodeURI(key())}`;
  const response = await fetch(path, { method, headers, body: body && JSON.stringify(body) }).catch(() => null);
  if (response?.ok) return response;
  const error = (await response?.json().catch(() => null))?.error;
  throw error ? failure(error.message, error.code) : lost();
}

export async function call(method, path, body) {
  const response = await send(method, path, body);
  return response.status === 204 ? null : response.json();
}

export const sessionPath = (name, action = "") => `v1/sessions/-${action}?name=${encodeURIComponent(name)}`;

export async function* stream(path, body) {
  const response = await send("POST", path, { ...body, stream: true, return_progress: true });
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
