// Small helpers for building the page from nodes and text.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

export const button = (label, onclick) => element("button", { type: "button", onclick }, label);

// A page that is served over plain HTTP has no `navigator.clipboard`, so this copies a selection.
export function copyButton(label, text) {
  const view = button(label, () => {
    const area = element("textarea", { value: text(), className: "unseen", readOnly: true });
    document.body.append(area);
    area.select();
    view.textContent = document.execCommand("copy") ? "Copied" : "Not copied";
    area.remove();
    view.focus({ preventScroll: true });
    setTimeout(() => (view.textContent = label), 1500);
  });
  return view;
}

export const count = (number) => number.toLocaleString("en");

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

// Resolves to the text typed (true if none was asked for), or null if the person cancels.
export function ask(question, verb, initial = null) {
  const dialog = byId("question");
  const input = Object.assign(byId("answer"), { value: initial ?? "", hidden: initial === null });
  input.required = !input.hidden;
  byId("question-text").textContent = question;
  byId("agree").textContent = verb;
  dialog.returnValue = "";
  dialog.showModal();
  input.select();
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(dialog.returnValue ? input.hidden || input.value.trim() : null);
  });
}
