// The queue of holds.
//
// An answer goes to the hold whose request is on the screen, by its id and never by its place in the
// list. Nothing but the operator replaces that hold: once it is over it stays, and says how it ended.

import { ask } from "../dialog.js";
import { h, memo, redraw } from "../dom.js";
import { capital, counted, joined, left, number, span, stamp, word } from "../format.js";
import { icon } from "../icons.js";
import { content, empty, exactBytes, exactly, facts, field, kbd, loading, pill, problem, sandboxLink, section, step } from "../parts.js";
import { amend, here } from "../route.js";
import { mayAct, store } from "../store.js";
import { bytesOf, clip } from "../text.js";
import { grantList } from "./grants.js";

// A hold takes no answer until it has been shown for this long, so a key that was on its way cannot land on it.
const settleTime = 500;

const isPending = (hold) => word(hold.state) === "pending";
const isHalted = (hold) => store.halts.some(({ engagement, target }) => (target.sandbox ? target.sandbox === hold.sandbox : !engagement || engagement === hold.engagement));
const durations = [["900s", "15 minutes"], ["3600s", "1 hour"], ["28800s", "8 hours"], ["", "Until the engagement ends"]];

export function holds(scope) {
  const grants = grantList(scope);
  // The one on the screen: its id, and once it has come, the hold.
  let shown = {};

  const reread = scope.poll(1000, async () => {
    const asked = shown;
    if (!asked.id) return;
    try {
      const { hold } = await scope.read("GetHold", { id: asked.id });
      if (hold.engagement !== scope.engagement) asked.gone = true;
      // An answer may have overtaken this read.
      else if (!asked.hold || isPending(asked.hold) || !isPending(hold)) asked.hold = hold;
    } catch (error) {
      if (error.code !== "NotFound" && error.code !== "InvalidArgument") throw error;
      asked.gone = true;
    }
  });

  const queue = () => store.holds.get(scope.engagement);
  const answerable = (one) => mayAct() && one.hold && isPending(one.hold) && one.settled && !one.busy && !one.gone;

  async function send(one, call, request) {
    Object.assign(one, { busy: true, error: "" });
    redraw();
    try {
      one.hold = (await scope.act(call, { id: one.hold.id, note: one.note, ...request })).hold;
    } finally {
      one.busy = false;
      redraw();
    }
  }

  function answer(call) {
    const one = shown;
    if (!answerable(one)) return;
    if (call === "ApproveHold" && one.hold.partial) grant();
    else send(one, call).catch((error) => (one.error = error.message)).then(redraw);
  }

  function grant() {
    const one = shown;
    if (!answerable(one)) return;
    const { method, url, partial } = one.hold;
    ask({
      title: "Grant", confirm: "Grant",
      body: () => [
        h("p", "Sends ", h("span.mono", exactly(clip(`${method} ${url}`, 300))), ", and waiting and later requests too, within these bounds."),
        field("Requests", h("input", { name: "count", type: "number", min: 1, max: 1e15, placeholder: "Any number", autofocus: true, mount: (input) => (input.value = partial ? 1 : 100) }), "The one shown is the first."),
        field("For", h("select", { name: "duration", mount: (select) => (select.value = "3600s") }, durations.map(([value, label]) => h("option", { value }, label)))),
        field("Match", h("input.mono", { name: "match", maxlength: 2000, spellcheck: "false", placeholder: "The same method, host and path" }), "Or a method and a scope rule, such as POST https://app.shop.test/search*"),
      ],
      // With no bound at all the API would take it for an approval of one request.
      submit: ({ count, duration, match }) => {
        if (!count && !duration && !match.trim()) throw new Error("Give it a bound: a number, a time or a match.");
        return send(one, "ApproveHold", { count: Number(count), duration: duration || undefined, match: match.trim() });
      },
    });
  }

  const row = (hold) => h("button.item", { key: hold.id, type: "button", "data-id": hold.id, "aria-current": hold.id === shown.id, onclick: () => amend({ id: hold.id }) },
    h("span.title", h("span.method", exactly(clip(hold.method, 16))), h("span.mono", exactly(clip(hold.url.replace(/^https:\/\//, ""), 200)))),
    h("span.meta", h("span", joined([hold.channel, hold.replica || hold.sandbox, hold.count > 1 && `×${number(hold.count)}`], " · ")), h("span", isHalted(hold) ? "paused" : `${left(hold.expireTime)} left`)));

  function actions(one) {
    const button = (label, key, tone, onclick) => h("button", { type: "button", class: tone, "aria-keyshortcuts": key, "aria-disabled": !answerable(one), onclick }, label, kbd(key));
    const onkeydown = (event) => {
      if (event.key === "Enter") event.target.blur();
    };
    const next = queue()?.find((hold) => hold.id !== one.id);
    if (!isPending(one.hold)) {
      return h("footer.actions", h("p", { role: "status" }, icon("check"), `This hold is over: ${word(one.hold.state)}.`),
        next && h("button.primary", { type: "button", onclick: () => amend({ id: next.id }) }, "Next hold", kbd("j")));
    }
    if (!mayAct()) return h("footer.actions", h("p.muted", "An auditor can read holds, but not answer them."));
    return h("footer.actions",
      h("input.remark", { "aria-label": "Note", placeholder: "Note (n). If you deny, the agent is told it.", maxlength: 256, oninput: (e) => (one.note = e.target.value), onkeydown }),
      button("Deny", "d", "deny", () => answer("DenyHold")),
      button("Grant…", "g", "grant", grant),
      !one.hold.partial && button(one.hold.method === "(opaque)" ? "Open this endpoint" : "Approve once", "a", "primary approve", () => answer("ApproveHold")));
  }

  const request = memo((data) => {
    const bytes = bytesOf(data);
    return { note: `${counted(bytes.length, "byte")}, exactly as they were written`, block: exactBytes(bytes) };
  });
  const response = memo((data) => data && content(bytesOf(data)));

  function pane(one) {
    const { hold } = one;
    if (!one.id) return empty("hold", "Nothing is waiting", "A request that needs a person appears here. None of it is sent until you answer.");
    if (one.gone) return empty("search", "No such hold", "Only the last 256 that are over are kept. The timeline has the rest.");
    if (!hold) return loading();
    const settle = () => setTimeout(() => {
      one.settled = true;
      redraw();
    }, settleTime);
    return h("article.column.hold", { key: hold.id, "data-id": hold.id, "aria-label": "Hold", mount: settle },
      h(".scroll.padded", { tabindex: 0 },
        h("header.subject", h("h2.mono", exactly(`${hold.method} ${hold.url}`)), pill(word(hold.state))),
        facts([
          ["Held because", h("bdi", capital(hold.reason))],
          [hold.replica ? "Replica" : "Sandbox", hold.sandbox && [sandboxLink(hold.sandbox, hold.replica || hold.sandbox), hold.joinedSandboxes.length > 0 && ` and ${counted(hold.joinedSandboxes.length, "other")}`]],
          ["Channel", joined([hold.channel, hold.fromTarget && "(the target's own traffic)"])],
          ["Like requests", hold.count > 1 && `${number(hold.count)}, of which this is the first`],
          ["Client", hold.abandoned && isPending(hold) && "Has stopped waiting. An approval still sends the request."],
          ["Waiting", isPending(hold) && `${span(Date.now() - new Date(hold.createTime))} so far. ${isHalted(hold) ? "It is paused: its clock has stopped, and it cannot be approved." : `Denied in ${left(hold.expireTime)} unless answered.`}`],
          ["Decided", hold.decideTime && joined([stamp(hold.decideTime), hold.decidedBy && `by ${hold.decidedBy}`])],
          ["Note", hold.note && h("bdi", hold.note)], ["Grant", hold.grant], ["Failure", hold.failure && h("bdi", hold.failure)],
          ["Hold", h("span.mono", hold.id)],
        ]),
        section("Request", request(hold.request).note, request(hold.request).block,
          hold.partial && h("p.caution", icon("alert"), "It goes on past what is shown, so only a grant can release it.")),
        hold.response && section("Response", "", response(hold.response))),
      problem(one.error),
      actions(one));
  }

  function draw({ id }) {
    const waiting = queue();
    id ||= shown.id ?? waiting?.[0]?.id;
    if (id !== shown.id) {
      shown = { id, note: "" };
      reread();
    }
    return h(".split",
      h(".column.list",
        h("h2.list-title", "Waiting", h("span.note", waiting?.length ?? "")),
        h(".scroll.queue", waiting?.length === 0 && h("p.none", "None"), waiting?.map(row)),
        grants.draw()),
      waiting ? pane(shown) : loading());
  }

  const move = (by) => () => amend({ id: step(queue() ?? [], here().params.id ?? shown.id, by) });
  return { draw, keys: { j: move(1), k: move(-1), a: () => answer("ApproveHold"), d: () => answer("DenyHold"), g: grant, n: () => document.querySelector(".remark")?.focus() } };
}
