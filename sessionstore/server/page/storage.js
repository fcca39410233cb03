// Draw what one's saved state takes of the disk, in parts that add up.

import { call } from "./api.js";
import { button, byId, element, size } from "./dom.js";
import { report } from "./notice.js";

const PARTS = {
  other_sessions: "Smaller conversations",
  common: "Openings that several conversations share",
  former_branches: "Earlier versions of edited conversations",
  responses: "Responses that other apps have stored",
  unanswered: "First messages and documents that got no reply",
  anonymous: "Prompts of other apps",
};

const ERASABLE = { unanswered: "what got no reply", anonymous: "the prompts of other apps" };

function bar(label, bytes, most, note = size(bytes)) {
  const meter = element("progress", { value: bytes, max: Math.max(most, 1) });
  return element("label", { className: "usage" }, element("span", { dir: "auto" }, label), element("span", { className: "quiet" }, note), meter);
}

function total({ bytes, quota, store_limit: storeLimit }) {
  const limit = quota === null ? (storeLimit === null ? ", with no limit" : ` of the ${size(storeLimit)} that everyone shares`) : ` of your quota of ${size(quota)}`;
  return bar("Your saved state", bytes, quota ?? storeLimit ?? bytes, size(bytes) + limit);
}

export async function showStorage() {
  const usage = await call("GET", "v1/storage");
  const eraseAnonymous = () => call("DELETE", "v1/storage/anonymous").then(showStorage).catch(report);
  const erasable = usage.parts.map(({ kind }) => ERASABLE[kind]).filter(Boolean);
  const explanation =
    "Saved state lets a conversation resume at once. When there is no more room, the state that was used longest ago goes. " +
    `Your messages always stay, and take another ${size(usage.transcript_bytes)}.`;
  const views = [
    total(usage),
    element("p", { className: "quiet" }, explanation),
    usage.parts.length && element("h3", {}, "It consists of"),
    ...usage.parts.map(({ kind, name, bytes }) => bar(name ?? PARTS[kind], bytes, usage.bytes)),
    usage.anonymous_bytes && button(`Erase ${erasable.join(" and ")}`, eraseAnonymous),
  ];
  byId("storage-body").replaceChildren(...views.filter(Boolean));
  if (!byId("storage").open) byId("storage").showModal();
}
