// Small pieces that several views share.

import { h, marked } from "./dom.js";
import { icon } from "./icons.js";
import { to } from "./route.js";
import { spellBytes, spellExactly, spellProse, utf8 } from "./text.js";

const tones = new Map(Object.entries({
  good: ["allow", "running", "ready", "approved", "done"],
  warn: ["hold", "pending", "paused", "shed", "alert", "frozen", "expired"],
  bad: ["deny", "denied", "killed", "failed", "lost", "pause sandbox", "pause engagement"],
}).flatMap(([tone, words]) => words.map((word) => [word, tone])));

export const toneOf = (word) => tones.get(word) ?? "quiet";
export const pill = (word, tone = toneOf(word)) => word && h("span.pill", { class: tone }, word);
export const dot = (word) => h("span.dot", { class: toneOf(word), role: "img", "aria-label": word, title: word });
const hearsay = { WITNESS_GUEST: ["guest", "Reported by the guest, which may lie"], WITNESS_HARNESS: ["harness", "Reported by the agent's harness, and not observed"] };
export const witnessOf = (e) => hearsay[e.witness]?.[1] ?? `${e.producer}, outside the guest`;
export const witnessTag = (e) => hearsay[e.witness] && h("span.tag", { title: witnessOf(e) }, hearsay[e.witness][0]);

export const kbd = (key) => h("kbd", { "aria-hidden": true }, key);

export const empty = (name, title, hint) => h(".empty", icon(name), h("h3", title), hint && h("p", hint));
export const loading = () => h(".empty", h("p", "Loading…"));
export const problem = (message) => message && h("p.problem", { role: "alert" }, message);

export const iconButton = (name, label, onclick) => h("button.bare", { type: "button", title: label, "aria-label": label, onclick }, icon(name));

// facts takes pairs of label and value, and leaves out those with no value.
export const facts = (pairs) => h("dl.facts", pairs.filter(([, value]) => value).map(([label, value]) => [h("dt", label), h("dd", value)]));

export const section = (title, note, ...content) => h("section.part", h("h3", title, note && h("span.note", note)), content);

export const sandboxLink = (id, label = id) => id && h("a.mono", { href: to("timeline", { sandbox: id }) }, label);

export const exactly = (text) => marked(spellExactly(text));
export const prose = (text) => marked(spellProse(text));

// Each line has a number in the margin, so that one that wraps cannot pass for two.
export const exactBytes = (bytes) =>
  h("pre.bytes", (bytes.match(/[^\n]*\n|[^\n]+/g) ?? []).map((line) => h("span.line", marked(spellBytes(line), Infinity))));

export function content(bytes) {
  const text = utf8(bytes);
  return text === null ? exactBytes(bytes) : h("pre.block", prose(text));
}

export const field = (label, control, hint) => h("label.field", h("span", label), control, hint && h("small", hint));

// choice takes pairs of value and label.
export const choice = (label, value, options, onchange) =>
  h("select", { "aria-label": label, class: value && "set", value, onchange: (e) => onchange(e.target.value) },
    options.map(([option, text]) => h("option", { key: option, value: option }, text)));

let typing;

// While it has the focus the field keeps its own text, and reports that once typing has paused.
export function searchField(label, text, onsearch) {
  const report = (input) => {
    clearTimeout(typing);
    if (input.isConnected) onsearch(input.value.trim());
  };
  return h("label.search", icon("search"), h("input", {
    type: "search", placeholder: label, "aria-label": label, maxlength: 256, spellcheck: "false",
    value: document.activeElement?.type === "search" ? document.activeElement.value : text,
    onchange: ({ target }) => report(target),
    oninput({ target }) {
      clearTimeout(typing);
      typing = setTimeout(report, 250, target);
    },
  }), kbd("/"));
}

// step returns the id of the item after or before the one with an id, or the first if that is not among them.
export function step(items, id, by) {
  const at = items.findIndex((item) => item.id === id);
  queueMicrotask(() => queueMicrotask(() => document.querySelector(".view [aria-current=true]")?.scrollIntoView({ block: "nearest" })));
  return (at < 0 ? items[0] : items[at + by])?.id ?? id;
}
