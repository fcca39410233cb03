// The scrolling list of messages. It follows a reply only while the reader stays at its end.

import { byId, element } from "./dom.js";

const log = byId("messages");
let isFollowing = true;
let lastTop = 0;

export function followEnd() {
  [isFollowing, lastTop] = [true, 0];
}

// Bring a word of a message into view, even if it is folded away. Markdown may have split it, so that it is not found.
export function reveal(index, word) {
  const article = log.children[index];
  if (!article) return;
  const texts = document.createTreeWalker(article, NodeFilter.SHOW_TEXT);
  const pattern = new RegExp(word.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&"), "g");
  const places = [];
  while (texts.nextNode()) for (const { index: at } of texts.currentNode.data.matchAll(pattern)) places.push([texts.currentNode, at]);
  const [node, at] = places.find(([text, at]) => !/[\p{L}\p{N}]/u.test(text.data[at - 1] ?? "")) ?? places[0] ?? [];
  const mark = element("mark");
  if (node) {
    const range = new Range();
    range.setStart(node, at);
    range.setEnd(node, at + word.length);
    range.surroundContents(mark);
    mark.closest("details")?.setAttribute("open", "");
  }
  isFollowing = false;
  (node ? mark : article).scrollIntoView({ block: "center", inline: "center" });
}

// Each item is { identity, make, update? }. A view whose identity is unchanged stays, with its focus and its folds.
export function drawLog(items) {
  if (log.scrollHeight - log.scrollTop - log.clientHeight < 4) isFollowing = true;
  else if (log.scrollTop < lastTop) isFollowing = false;
  const top = log.scrollTop;
  items.forEach(({ identity, make, update }, at) => {
    const old = log.children[at];
    if (old?.identity !== identity) {
      const view = Object.assign(make(), { identity });
      if (old?.querySelector("details.aside[open]")) view.querySelector("details.aside")?.setAttribute("open", "");
      if (old) old.replaceWith(view);
      else log.append(view);
    }
    update?.(log.children[at]);
  });
  while (log.children.length > items.length) log.lastChild.remove();
  log.scrollTop = isFollowing ? log.scrollHeight : top;
  lastTop = log.scrollTop;
}
