// The scrolling list of messages. It follows a reply only while the reader stays at its end.

import { byId } from "./dom.js";

const log = byId("messages");
let isFollowing = true;
let lastTop = 0;

export function followEnd() {
  [isFollowing, lastTop] = [true, 0];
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
