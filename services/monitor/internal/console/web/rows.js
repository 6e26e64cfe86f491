// The table of events that the timeline, the callbacks and an alert's evidence share.

import { h, memoEach } from "./dom.js";
import { fineClock, stamp } from "./format.js";
import { pill, problem, witnessTag } from "./parts.js";
import { summary } from "./summary.js";

const pauses = (e) => e.alert?.action.startsWith("pause");

function markOf(e) {
  if (pauses(e)) return pill("pause", "bad");
  if (e.verdict === "allow") return h("span.allowed", "allow");
  return pill(e.verdict);
}

const emphasis = (e) => (pauses(e) || e.kind === "halt.kill" ? "bad" : ["alert", "gap", "halt.pause"].includes(e.kind) && "warn");

// Events never change, so neither do their cells.
const cellsOf = memoEach((e) => {
  const { subject, outcome } = summary(e);
  return [
    h("time.mono", { title: stamp(e.time) }, fineClock(e.time)),
    h("span.source.mono", e.replica || e.sandbox),
    h("span.kind", e.kind),
    h("span", markOf(e)),
    h("span.what", witnessTag(e),
      subject && h("bdi.mono", subject), h("bdi.outcome", outcome)),
  ];
});

export const eventHeading = () => h(".event.heading", { "aria-hidden": true }, h("span", "Time (UTC)"), h("span.source", "Source"), ["Kind", "Verdict", "Detail"].map((name) => h("span", name)));

export const eventRow = (e, chosen, onchoose) =>
  h("button.event", { key: e.id, type: "button", class: emphasis(e), "data-id": e.id, "aria-current": e.id === chosen, onclick: () => onchoose(e.id) }, cellsOf(e));

export const olderButton = (feed, label = "Show older") => h(".older", { key: "older" }, problem(feed.error),
  feed.hasOlder && h("button", { type: "button", "aria-disabled": feed.busy, onclick: () => feed.readOlder() }, feed.busy ? "Loading…" : label));

export function followButton(feed) {
  const onclick = () => {
    feed.follow(!feed.following);
    if (feed.following) document.querySelector(".view .follows")?.scrollTo(0, 0);
  };
  return h("button.follow", { type: "button", class: feed.behind && "primary", "aria-pressed": feed.following, onclick },
    feed.following ? [h("span.dot.good"), "Following"] : feed.behind ? "Show new events" : "Follow");
}
