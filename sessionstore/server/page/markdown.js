// The Markdown that models write. HTML stays text, images are not fetched, and only web links are links.

import { element } from "./dom.js";

const MAX_DEPTH = 8;
const FENCE = /^\s*(`{3,}|~{3,})[^`]*$/;
const HEADING = /^(#{1,6})\s+(.*)/;
const RULE = /^\s*([-*_])(\s*\1){2,}\s*$/;
const ITEM = /^(\s*)(?:[-*+]|(\d{1,9})[.)])\s+/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[\s|:-]+$/;
const SPAN =
  /\\([\\`*_[\]#|])|`([^`\n]+)`|\*\*(\S(?:.{0,500}?\S)?)\*\*|~~(.{1,500}?)~~|(?<![\w*])([*_])(\S(?:.{0,500}?\S)??)\5(?![\w*])|!?\[([^\]\n]{1,500})\]\((https?:\/\/[^\s)]+)\)/g;

function inline(text, depth) {
  if (depth > MAX_DEPTH) return [text];
  const nodes = [];
  let done = 0;
  for (const found of text.matchAll(SPAN)) {
    const [whole, escaped, code, strong, struck, , stressed, label, href] = found;
    const wrap = (tag, inner, properties) => element(tag, properties, ...inline(inner, depth + 1));
    nodes.push(text.slice(done, found.index));
    if (escaped) nodes.push(escaped);
    else if (code) nodes.push(element("code", {}, code));
    else if (href) nodes.push(wrap("a", label, { href, title: href, target: "_blank", rel: "noopener noreferrer" }));
    else nodes.push(wrap(strong ? "strong" : struck ? "del" : "em", strong ?? struck ?? stressed));
    done = found.index + whole.length;
  }
  return [...nodes, text.slice(done)];
}

function takeWhile(lines, belongs) {
  const end = lines.findIndex((line, index) => !belongs(line, index));
  return lines.splice(0, end < 0 ? lines.length : end);
}

function list(lines, depth) {
  const [, indent, start] = lines[0].match(ITEM);
  const node = start ? element("ol", { start }) : element("ul");
  const isSibling = (found) => found && found[1].length <= indent.length && !found[2] === !start;
  while (isSibling(lines[0]?.match(ITEM))) {
    const width = lines[0].match(ITEM)[0].length;
    const first = lines.shift().slice(width);
    const rest = takeWhile(lines, (line) => !line.trim() || line.search(/\S/) > indent.length);
    const dedented = rest.map((line) => line.slice(Math.min(width, Math.max(0, line.search(/\S/)))));
    node.append(element("li", {}, ...blocks([first, ...dedented], depth + 1)));
  }
  return node;
}

function table(lines, depth) {
  const [head, , ...body] = takeWhile(lines, (line) => line.includes("|"));
  const cells = (line) => line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
  const row = (line, tag) => element("tr", {}, ...cells(line).map((cell) => element(tag, {}, ...inline(cell.trim(), depth))));
  return element("table", {}, row(head, "th"), ...body.map((line) => row(line, "td")));
}

function block(lines, depth) {
  const [fence, heading] = [lines[0].match(FENCE), lines[0].match(HEADING)];
  const startsTable = (index) => lines[index].includes("|") && TABLE_RULE.test(lines[index + 1] ?? "");
  if (fence) {
    lines.shift();
    const code = takeWhile(lines, (line) => !line.trim().startsWith(fence[1]));
    lines.shift();
    return element("pre", { tabIndex: 0 }, element("code", {}, code.join("\n")));
  }
  if (heading || RULE.test(lines[0])) {
    lines.shift();
    return heading ? element(`h${Math.min(6, heading[1].length + 1)}`, {}, ...inline(heading[2], depth)) : element("hr");
  }
  if (depth < MAX_DEPTH && lines[0].startsWith(">")) {
    const quoted = takeWhile(lines, (line) => line.startsWith(">")).map((line) => line.replace(/^> ?/, ""));
    return element("blockquote", {}, ...blocks(quoted, depth + 1));
  }
  if (depth < MAX_DEPTH && ITEM.test(lines[0])) return list(lines, depth);
  if (startsTable(0)) return table(lines, depth);
  const startsBlock = (line, index) => [FENCE, HEADING, ITEM, /^>|^\s*$/].some((start) => start.test(line)) || startsTable(index);
  const paragraph = takeWhile(lines, (line, index) => index === 0 || !startsBlock(line, index));
  return element("p", {}, ...inline(paragraph.join("\n"), depth));
}

function blocks(lines, depth) {
  const nodes = [];
  while (lines.length) {
    if (lines[0].trim()) nodes.push(block(lines, depth));
    else lines.shift();
  }
  return nodes;
}

export const markdown = (text) => blocks(text.split(/\r?\n/), 0);
