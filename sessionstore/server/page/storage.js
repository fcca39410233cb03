// Draw one's usage against the quota.

import { call } from "./api.js";
import { button, byId, count, element, size } from "./dom.js";

function bar(label, bytes, most, note) {
  const meter = element("progress", { value: bytes, max: Math.max(most, 1) });
  return element("label", { className: "usage" }, element("span", {}, label), element("span", { className: "quiet" }, note), meter);
}

export async function showStorage() {
  const [usage, { data: sessions, has_more: hasOlder }] = await Promise.all([call("GET", "v1/storage"), call("GET", "v1/sessions?limit=100")]);
  const limit = usage.quota ?? usage.store_limit;
  const whose = usage.quota === null ? "the store's" : "your quota of";
  const largest = Math.max(usage.anonymous_bytes, ...sessions.map((session) => session.cached_bytes));
  const eraseAnonymous = () => call("DELETE", "v1/storage/anonymous").then(showStorage);
  const parts = [
    bar("In all", usage.bytes, limit ?? usage.bytes, size(usage.bytes) + (limit === null ? ", with no limit" : ` of ${whose} ${size(limit)}`)),
    element("p", { className: "quiet" }, "When it is full, the state used longest ago goes. Messages always stay. Branches share their common part."),
    ...sessions
      .sort((one, other) => other.cached_bytes - one.cached_bytes)
      .map(({ name, pinned, cached_bytes: bytes, cached_tokens: tokens }) =>
        bar(name, bytes, largest, `${count(tokens)} tokens, ${size(bytes)}${pinned ? ", pinned" : ""}`),
      ),
  ];
  if (hasOlder) parts.push(element("p", { className: "quiet" }, `These are the ${sessions.length} latest conversations.`));
  if (usage.anonymous_bytes) {
    parts.push(bar("From other apps", usage.anonymous_bytes, largest, size(usage.anonymous_bytes)));
    parts.push(button("Erase the state from other apps", eraseAnonymous));
  }
  byId("storage-body").replaceChildren(...parts);
  if (!byId("storage").open) byId("storage").showModal();
}
