// Alerts, each with the events that it rests on.

import { h, redraw } from "../dom.js";
import { feeds } from "../feed.js";
import { ago, capital, counted, stamp } from "../format.js";
import { halt } from "../halt.js";
import { icon } from "../icons.js";
import { eventDetail, lookUp } from "../inspector.js";
import { choice, empty, facts, loading, pill, problem, sandboxLink, section, step } from "../parts.js";
import { amend, to } from "../route.js";
import { eventRow, olderButton } from "../rows.js";
import { lastSeenAlert, mayAct, seeAlerts, store } from "../store.js";
import { actionOf } from "../summary.js";
import { clip } from "../text.js";

const maxEvidence = 200;
const outcomes = { log: "Logged, with no alert", alert: "Raised, with no halt", "pause sandbox": "Pauses the sandbox", "pause engagement": "Pauses the engagement" };

export function alerts(scope) {
  const feedFor = feeds(scope);
  const findAlert = lookUp(scope, true);
  const findEvidence = lookUp(scope, true);
  const detail = eventDetail(scope);
  let feed = null;
  let chosen;
  let opened = {};
  // Those that were new when the view was opened stay marked while it is.
  let seenBefore;

  const row = (e) => h("button.item", { key: e.id, type: "button", "data-id": e.id, "aria-current": e.id === chosen, onclick: () => amend({ id: e.id }) },
    h("span.title", e.kind === "alert" && Number(e.id) > seenBefore && h("span.dot.new", { role: "img", "aria-label": "new" }), h("strong", e.alert?.detector), e.alert && pill(actionOf(e.alert))),
    h("bdi.reason", clip(e.reason, 200)),
    h("span.meta", h("span.mono", e.replica || e.sandbox), h("span", ago(e.time))));

  function pane() {
    if (!/^\d{1,18}$/.test(chosen ?? "")) return feed.loaded ? empty("check", "No alerts", "The detectors read every event as it is recorded. What they raise appears here, with its evidence.") : loading();
    const listed = feed.events.find((e) => e.id === chosen);
    const found = listed ? { events: [listed] } : findAlert([chosen]);
    const e = found.events?.[0];
    if (!e?.alert) return found.events ? empty("search", "No such alert") : problem(found.error) || loading();
    const { events, error } = findEvidence(e.alert.evidence.slice(-maxEvidence));
    const open = opened.alert === e.id ? opened.event : events?.at(-1)?.id;
    const toggle = (event) => {
      opened = { alert: e.id, event: event === open ? "" : event };
      redraw();
    };
    const running = store.sandboxes?.some((s) => s.id === e.sandbox && !s.halt);
    return h("article.column.alert", { key: e.id, "aria-label": "Alert" }, h(".scroll.padded", { tabindex: 0 },
      h("header.subject", h("h2", e.alert.detector, h("span.note", `#${e.id}`)),
        running && mayAct() && h("button", { type: "button", onclick: () => halt("Pause", scope, e.sandbox) }, icon("pause"), "Pause this sandbox"),
        h("a.button", { href: to("timeline", { sandbox: e.sandbox, event: e.id }) }, "Timeline")),
      h("p.lead", h("bdi", e.reason)),
      facts([["Time", stamp(e.time)], ["Action", outcomes[actionOf(e.alert)] ?? capital(e.alert.action)],
        [e.replica ? "Replica" : "Sandbox", sandboxLink(e.sandbox, e.replica || e.sandbox)], ["Destination", e.destination && h("bdi.mono", e.destination)]]),
      section("Evidence", counted(e.alert.evidence.length, "event"), problem(error),
        events?.length > 0 && h(".events.card", events.map((one) => [eventRow(one, open, toggle), one.id === open && h(".opened", { key: `open ${one.id}` }, detail(one.id).body)])))));
  }

  function draw({ id, all = "" }) {
    feed = feedFor({ kinds: all ? ["alert", "finding"] : ["alert"] });
    chosen = id || chosen || feed.events[0]?.id;
    if (store.engagements) {
      seenBefore ??= lastSeenAlert(scope.engagement);
      if (feed.events.length > 0 && !document.hidden && feed.events[0].id > lastSeenAlert(scope.engagement)) {
        seeAlerts(scope.engagement, Number(feed.events[0].id));
        redraw();
      }
    }
    return h(".split",
      h(".column.list",
        h(".list-title", choice("Which", all, [["", "Alerts"], ["1", "Alerts and findings"]], (value) => amend({ all: value })),
          !feed.following && h("button.end", { type: "button", class: feed.behind && "primary", onclick: () => feed.follow(true) }, "Show the latest")),
        h(".scroll", feed.loaded && feed.events.length === 0 && h("p.none", "None"), feed.events.map(row), olderButton(feed))),
      pane());
  }

  const move = (by) => () => amend({ id: step(feed.events, chosen, by) });
  return { draw, keys: { j: move(1), k: move(-1) } };
}
