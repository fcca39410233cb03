// Start the page, follow its links, and connect its controls.

import { call, readSession, RETRY_MS } from "./api.js";
import { attach, changeDraft, changeSettings, draw, erase, open, openInsteadOf, rename, resume, sendDraft, stop, togglePin } from "./conversation.js";
import { byId } from "./dom.js";
import { key, signIn } from "./identity.js";
import { reveal } from "./log.js";
import { chooseModel, listModels } from "./models.js";
import { guarded, notify, report } from "./notice.js";
import { list } from "./sidebar.js";
import { showStorage } from "./storage.js";
import { claimUnsent } from "./unsent.js";

const SEARCH_PAUSE_MS = 200;
let hasStarted = false;
let latestLink = 0;
let searchTimer;
let sentBeforeLoad = [];

function showMenu(isOpen) {
  document.body.classList.toggle("menu-open", isOpen);
  byId("menu").ariaExpanded = isOpen;
}

// The page's own links hold an id, so that a browser's history keeps no title. One with a name works too.
function linkedSession() {
  const text = location.hash.slice(1);
  if (/^\/[1-9]\d*$/.test(text)) return { id: text.slice(1) };
  return text ? { name: new URLSearchParams(`name=${text.replace(/[&+]/g, encodeURIComponent)}`).get("name") } : null;
}

async function start() {
  const [user] = await Promise.all([list(), listModels()]);
  sentBeforeLoad = claimUnsent(user);
  byId("sign-out").hidden = !key;
  hasStarted = true;
}

// During an outage it keeps trying, until another link is followed.
async function followLink({ found, unsaved } = {}) {
  const [link, which] = [++latestLink, linkedSession()];
  showMenu(false);
  try {
    if (!hasStarted) await start();
    const session = which && (await readSession(which));
    if (link !== latestLink) return;
    byId("app").hidden = false;
    notify();
    if (which && !session) openInsteadOf(which.id);
    else open(session ?? unsaved);
    for (const sent of sentBeforeLoad.splice(0)) resume(sent).catch(report);
    byId("draft").focus();
    if (found) reveal(found.message, found.word);
  } catch (error) {
    byId("app").hidden = false;
    report(error);
    if (error.code === "lost") setTimeout(() => link === latestLink && followLink({ found }), RETRY_MS);
  }
}

function goTo(url, link) {
  if (new URL(url, location).href !== location.href) history.pushState(null, "", url);
  followLink(link);
}

const clicks = {
  new: () => goTo(location.pathname),
  more: () => list({ older: true }),
  attach: () => byId("files").click(),
  stop,
  pin: togglePin,
  rename,
  delete: erase,
  "show-settings": changeSettings,
  "show-storage": showStorage,
  "sign-out": () => signIn(null),
};
for (const [id, action] of Object.entries(clicks)) byId(id).onclick = guarded(action);
byId("model").onchange = () => (chooseModel(), draw());
byId("menu").onclick = () => showMenu(!document.body.classList.contains("menu-open"));

byId("conversations").onclick = (event) => {
  const link = event.target.closest("a");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  goTo(link.hash || location.pathname, link);
};
byId("search").oninput = () => {
  clearTimeout(searchTimer);
  searchTimer = setTimeout(guarded(list), SEARCH_PAUSE_MS);
};

byId("sign-in").onsubmit = async (event) => {
  event.preventDefault();
  const typed = byId("key").value.trim();
  byId("key").value = "";
  try {
    await call("GET", "v1/sessions?limit=1", undefined, { withKey: typed });
    signIn(typed, { remember: byId("remember").checked });
  } catch (error) {
    byId("sign-in-error").textContent = error.code === "invalid_api_key" ? "This key is not valid." : error.message;
  }
};

byId("composer").onsubmit = guarded(sendDraft);
byId("send").onmousedown = (event) => event.preventDefault(); // The message box keeps the focus.
byId("draft").oninput = () => changeDraft({ text: byId("draft").value });
byId("draft").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    byId("composer").requestSubmit();
  }
};
byId("draft").onpaste = ({ clipboardData: { files, types } }) => {
  // A word processor adds a picture of the text that it copies.
  if (files.length && !types.includes("text/plain")) guarded(() => attach([...files]))();
};
byId("files").onchange = guarded(() => {
  const files = [...byId("files").files];
  byId("files").value = "";
  return attach(files);
});

addEventListener("keydown", (event) => event.key === "Escape" && !event.target.closest("dialog, #search") && byId("stop").click());
addEventListener("hashchange", () => followLink());
followLink();
