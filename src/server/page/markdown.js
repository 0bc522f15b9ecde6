// The Markdown that chat models write, built as elements. HTML stays text, and an image becomes a link.
import { copyButton, element } from "./dom.js";

const MAX_DEPTH = 12;

// Spans are bounded, so that unclosed markers cannot make a long line take quadratic time.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[\\`*_~|#$<>!.+-])/,
    /(?<!`)(?<ticks>`{1,3})(?!`)(?<code>[^]{1,2000}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]{0,500})\]\((?<href>(?:https?:\/\/|mailto:)(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})\)/,
    /(?<url>https?:\/\/[^\s<>`]{0,2000}[\w/=#])/,
    /(?<stars>\*{1,3})(?<starred>[^\s*](?:[^]{0,2000}?[^\s*])??)\k<stars>(?!\*)/,
    /(?<![\p{L}\p{N}_])(?<bars>_{1,3})(?<barred>[^\s_](?:[^]{0,2000}?[^\s_])??)\k<bars>(?![\p{L}\p{N}_])/u,
    /~~(?<struck>[^~]{1,2000})~~/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "gu",
);

const link = (href, text) => element("a", { href, title: href, target: "_blank", rel: "noreferrer" }, text || href);

function span({ escaped, code, label, href, url, stars, starred, bars, barred, struck }, depth) {
  if (escaped) return escaped;
  if (code) return element("code", {}, code);
  if (href || url) return link(href ?? url, label);
  const content = inline(struck ?? starred ?? barred, depth + 1);
  if (struck) return element("del", {}, content);
  const marks = (stars ?? bars).length;
  return marks === 1 ? element("em", {}, content) : element("strong", {}, marks === 2 ? content : element("em", {}, content));
}

function inline(text, depth = 0) {
  const result = new DocumentFragment();
  let end = 0;
  for (const match of depth < MAX_DEPTH ? text.matchAll(INLINE) : []) {
    result.append(text.slice(end, match.index), span(match.groups, depth));
    end = match.index + match[0].length;
  }
  result.append(text.slice(end));
  return result;
}

const FENCE = /^( *)(`{3,}|~{3,})([^`]*)$/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;

const indentOf = (line) => line.length - line.trimStart().length;
const unindent = (line, most) => line.slice(Math.min(indentOf(line), most));
const isTable = (lines, at) => lines[at].includes("|") && TABLE_RULE.test(lines[at + 1] ?? "");

// The index of the first line from `at` on that fails `test`.
function skip(lines, at, test) {
  while (at < lines.length && test(lines[at], at)) ++at;
  return at;
}

// Each kind of block takes the lines and a place. If one starts there, it gives its end and a function that builds it.

function codeBlock(lines, at) {
  const [, indent, fence, language] = lines[at].match(FENCE) ?? [];
  if (!fence) return null;
  const close = skip(lines, at + 1, (line) => !(line.trim().startsWith(fence) && /^[`~]+$/.test(line.trim())));
  const build = () => {
    const code = lines.slice(at + 1, close).map((line) => unindent(line, indent.length)).join("\n");
    const caption = element("figcaption", {}, element("span", {}, language.trim()), copyButton(() => code));
    return element("figure", {}, caption, element("pre", {}, element("code", {}, code)));
  };
  return [close + 1, build];
}

function heading(lines, at) {
  const [, level, text] = lines[at].match(HEADING) ?? [];
  return level && [at + 1, () => element(`h${level.length}`, {}, inline(text))];
}

function rule(lines, at) {
  return RULE.test(lines[at]) && [at + 1, () => element("hr")];
}

function quote(lines, at, depth) {
  const end = skip(lines, at, (line) => QUOTE.test(line));
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return end > at && [end, () => container("blockquote", inner, depth)];
}

function list(lines, at, depth) {
  const [, indent, number] = lines[at].match(ITEM) ?? [];
  if (indent === undefined) return null;
  const startsItem = (line) => ITEM.test(line) && !RULE.test(line) && !line.match(ITEM)[2] === !number;
  const items = [];
  while (at < lines.length && startsItem(lines[at])) {
    const width = lines[at].match(ITEM)[0].length;
    const end = skip(lines, at + 1, (line) => !line.trim() || indentOf(line) > indent.length + 1);
    items.push([lines[at].slice(width), ...lines.slice(at + 1, end).map((line) => unindent(line, width))]);
    at = end;
  }
  const build = () => {
    const node = number ? element("ol", { start: number }) : element("ul");
    for (const item of items) node.append(container("li", item, depth));
    return node;
  };
  return [at, build];
}

function table(lines, at) {
  if (!isTable(lines, at)) return null;
  const end = skip(lines, at + 2, (line) => line.includes("|"));
  const cells = (line) => line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/).map((cell) => cell.trim());
  const aligns = cells(lines[at + 1]).map((cell) => (/^:.*:$/.test(cell) ? "center" : cell.endsWith(":") ? "right" : ""));
  const row = (line, tag) =>
    element("tr", {}, ...cells(line).map((cell, column) => element(tag, { className: aligns[column] ?? "" }, inline(cell))));
  return [end, () => element("table", {}, row(lines[at], "th"), ...lines.slice(at + 2, end).map((line) => row(line, "td")))];
}

function paragraph(lines, at) {
  const interrupts = (line, index) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((it) => it.test(line)) || isTable(lines, index);
  const end = skip(lines, at + 1, (line, index) => line.trim() && !interrupts(line, index));
  return [end, () => element("p", { dir: "auto" }, inline(lines.slice(at, end).join("\n").trim()))];
}

function* blocks(lines, depth) {
  const kinds = depth < MAX_DEPTH ? [codeBlock, heading, rule, quote, list, table, paragraph] : [paragraph];
  for (let at = 0; (at = skip(lines, at, (line) => !line.trim())) < lines.length; ) {
    let found;
    for (const kind of kinds) found ||= kind(lines, at, depth);
    const [end, build] = found;
    yield { source: lines.slice(at, end).join("\n"), build };
    at = end;
  }
}

function container(tag, lines, depth) {
  const node = element(tag);
  for (const { build } of blocks(lines, depth + 1)) node.append(build());
  return node;
}

const sources = new WeakMap();

// Rebuilds only the blocks that have changed, so that a long reply streams cheaply and a selection survives.
export function renderMarkdown(target, text) {
  let next = target.firstChild;
  for (const { source, build } of blocks(text.split(/\r?\n/), 0)) {
    if (next && sources.get(next) === source) {
      next = next.nextSibling;
    } else {
      sources.set(target.insertBefore(build(), next), source);
    }
  }
  while (next) {
    const stale = next;
    next = next.nextSibling;
    stale.remove();
  }
}
