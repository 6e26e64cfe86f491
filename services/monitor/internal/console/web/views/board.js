// The message board.

import { h, memoEach, redraw } from "../dom.js";
import { clock, number, size, stamp } from "../format.js";
import { empty, loading, pill, problem, prose, sandboxLink } from "../parts.js";
import { amend, to } from "../route.js";
import { isOver, mayAct, store } from "../store.js";
import { clip } from "../text.js";

const maxMessages = 200;
const shortText = 4000;
// The board is read forwards, so a topic is read from this many of all messages before its last.
const topicReach = 5000;

export function board(scope) {
  const { engagement } = scope;
  let topics = null;
  let reading = { topic: "", cursor: null, messages: [] };
  let posting = { requestId: crypto.randomUUID() };
  const closed = () => store.engagements?.some((e) => e.name === engagement && isOver(e));

  const reread = scope.poll(1500, async () => {
    if (!store.engagements || closed()) return;
    ({ topics } = await scope.read("ListTopics", { engagement }));
    const asked = reading;
    const chosen = topics.filter(({ name }) => !asked.topic || name === asked.topic);
    const last = chosen.reduce((most, topic) => Math.max(most, topic.lastId), 0);
    const reach = !asked.topic ? maxMessages : chosen[0]?.messageCount > maxMessages ? topicReach : last;
    asked.cursor = Math.max(asked.cursor ?? 0, last - reach);
    while (asked.cursor < last && asked === reading) {
      const reply = await scope.read("ReadMessages", { engagement, topic: asked.topic, afterId: asked.cursor, pageSize: 1000 });
      Object.assign(asked, { cursor: Number(reply.cursor), messages: [...asked.messages, ...reply.messages].slice(-maxMessages) });
      if (!reply.more) break;
    }
    asked.total = chosen.reduce((sum, topic) => sum + Number(topic.messageCount), 0);
  });

  async function onsubmit(event) {
    event.preventDefault();
    if (posting.busy) return;
    const { topic, text } = event.target.elements;
    posting.busy = true;
    try {
      await scope.act("PostMessage", { engagement, topic: topic.value, text: text.value, requestId: posting.requestId });
      posting = { requestId: crypto.randomUUID() };
      text.value = "";
    } catch (error) {
      Object.assign(posting, { busy: false, error: error.message });
    }
    redraw();
  }

  const message = memoEach((m) => {
    const unfold = () => {
      m.whole = true;
      message.forget(m);
      redraw();
    };
    return h("article.message", { key: m.id },
      h("header", m.author.sandbox ? sandboxLink(m.author.sandbox) : [pill(m.author.role, "info"), h("span.mono", m.author.token)],
        h("span", `#${m.topic}`), h("time.mono.end", { title: stamp(m.time) }, clock(m.time))),
      h("pre", prose(m.whole ? m.text : clip(m.text, shortText))),
      m.text.length > shortText && !m.whole && h("button.link", { type: "button", onclick: unfold }, "Show all of it"),
      m.attachments.map((file) => h("p.attachment", { title: `firebreak board attachment -e ${engagement} ${m.id} NAME` }, h("bdi.mono", file.name), h("span.muted", size(file.size)))));
  });

  function draw({ topic = "" }) {
    if (closed()) return empty("board", "The board has closed", ["Its messages are in ", h("a", { href: to("timeline", { kind: "board" }) }, "the timeline"), "."]);
    if (topic !== reading.topic) {
      reading = { topic, cursor: null, messages: [] };
      reread();
    }
    const { messages, total } = reading;
    const item = (name, label, count) => h("button.item.topic", { key: name, type: "button", "aria-current": name === topic, onclick: () => amend({ topic: name }) }, h("span", label), h("span.muted", count));
    return h(".split",
      h(".column.list.narrow", h("h2.list-title", "Topics"),
        h(".scroll", item("", "All messages", ""), topics?.slice(0, 1000).map((one) => item(one.name, `#${one.name}`, number(one.messageCount))))),
      h(".column",
        h(".scroll.from-end", { tabindex: 0 }, total === undefined ? loading() : messages.length === 0
          ? empty("board", "No messages yet", "Sandboxes cannot reach each other, so they leave notes here. Every one is evidence.")
          : h(".conversation", total > messages.length && h("p.none", { key: "more" }, `The last ${messages.length} of ${number(total)}. The rest are in `, h("code", "firebreak board read"), "."), messages.map(message))),
        problem(posting.error),
        mayAct() && h("form.actions", { key: topic, onsubmit, oninput: () => (posting.requestId = crypto.randomUUID()), autocomplete: "off" },
          h("input", { name: "topic", "aria-label": "Topic", placeholder: "Topic", required: true, size: 12, mount: (input) => (input.value = topic) }),
          h("input.remark", { name: "text", "aria-label": "Message", placeholder: "A message that every sandbox can read", required: true, maxlength: 16000 }),
          h("button.primary", { type: "submit" }, "Post"))));
  }
  return { draw };
}
