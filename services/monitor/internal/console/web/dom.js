// Views describe the page with h, and draw changes only what differs, so focus, selection and scrolling
// survive each poll. Every string becomes a text node, with its unsafe characters spelt out.

import { plain, spellLine } from "./text.js";

class Part {
  constructor(tag, props, children) {
    this.tag = tag;
    this.props = props;
    this.children = children;
  }
}

const none = {};
const textPart = (text) => new Part("#text", none, text);

// Each mark is an element, and a guest's text with enough of them would freeze the page and its kill switch.
const maxMarks = 32;

// marked takes the pieces that text.js makes. Escapes past the first `most` are spelt, but not marked.
export const marked = (pieces, most = maxMarks) => [...pieces.slice(0, 2 * most), pieces.slice(2 * most).join("")].flatMap((piece, i) => {
  if (!piece) return [];
  return i % 2 ? new Part("span", { class: "escape" }, [textPart(piece)]) : textPart(piece);
});

// What is absent keeps its place, so that its siblings keep their elements.
const partsOf = (child) => (child instanceof Part ? child : child === 0 || child ? marked(spellLine(String(child))) : textPart(""));

// h("button.primary", {onclick}, "Approve"). The props are optional. A key ties an element to one item.
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const props = rest[0]?.constructor === Object ? { ...rest.shift() } : {};
  props.class = [...classes, props.class].filter(Boolean).join(" ") || undefined;
  return new Part(tag || "div", props, rest.flat(Infinity).flatMap(partsOf));
}

const svgTags = new Set(["svg", "path"]);
const liveProps = new Set(["value", "checked"]);
const drawn = new WeakMap();

function create({ tag }) {
  if (tag === "#text") return document.createTextNode("");
  return svgTags.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
}

function setProp(node, name, value, old) {
  if (liveProps.has(name)) {
    if (node[name] !== value || old === undefined) node[name] = value;
  } else if (value === old || name === "key" || name === "mount") {
    // Nothing of the element changes.
  } else if (name.startsWith("on")) {
    node[name] = value || null;
  } else if (name === "vars") {
    for (const [variable, number] of Object.entries(value ?? none)) node.style.setProperty(`--${variable}`, Number(number));
  } else if (value == null || (value === false && !name.startsWith("aria-"))) {
    node.removeAttribute(name);
  } else {
    node.setAttribute(name, plain(String(value)));
  }
}

function update(node, part) {
  const old = drawn.get(node);
  if (old === part) return;
  drawn.set(node, part);
  if (part.tag === "#text") {
    if (node.data !== part.children) node.data = part.children;
    return;
  }
  draw(node, part.children);
  for (const name of Object.keys({ ...old?.props, ...part.props })) setProp(node, name, part.props[name], old?.props[name]);
  if (!old && part.props.mount) queueMicrotask(() => part.props.mount(node));
}

export function draw(parent, parts) {
  const identity = (part, i) => (part.props.key === undefined ? `${part.tag} at ${i}` : `${part.tag} for ${part.props.key}`);
  const had = new Map([...parent.childNodes].flatMap((node, i) => (drawn.has(node) ? [[identity(drawn.get(node), i), node]] : [])));
  const nodes = parts.map((part, i) => {
    const node = had.get(identity(part, i)) ?? create(part);
    had.delete(identity(part, i));
    return node;
  });
  const kept = new Set(nodes);
  for (const node of [...parent.childNodes]) if (!kept.has(node)) node.remove();
  let next = parent.firstChild;
  nodes.forEach((node, i) => {
    update(node, parts[i]);
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  });
}

let page = null;
let due = false;

export function show(view) {
  page = view;
  redraw();
}

// Not on an animation frame: a hidden tab has none, and its title must stay current.
export function redraw() {
  if (due || !page) return;
  due = true;
  queueMicrotask(() => {
    due = false;
    draw(document.getElementById("app"), [page()]);
  });
}

// memo keeps what is costly to describe for as long as its one argument is the same.
export function memo(describe) {
  let last;
  return (argument) => {
    if (!last || last.argument !== argument) last = { argument, result: describe(argument) };
    return last.result;
  };
}

// memoEach is memo for each of many objects, for as long as it lives or until it is forgotten.
export function memoEach(describe) {
  const results = new WeakMap();
  const described = (item) => results.get(item) ?? results.set(item, describe(item)).get(item);
  return Object.assign(described, { forget: (item) => results.delete(item) });
}
