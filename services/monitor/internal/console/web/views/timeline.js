// The log as it grows, with filters and search.

import { h } from "../dom.js";
import { feeds } from "../feed.js";
import { inspector } from "../inspector.js";
import { choice, empty, loading, searchField, step } from "../parts.js";
import { amend, here } from "../route.js";
import { eventHeading, eventRow, followButton, olderButton } from "../rows.js";
import { sandboxOptions } from "../store.js";

const kinds = [
  ["", "All kinds"], ["http,stream", "Requests"], ["flow,tls", "Flows"], ["dns", "DNS"], ["command,process,file,port", "Commands and processes"], ["trajectory", "Trajectory"],
  ["hold,grant", "Holds and grants"], ["alert,finding,review,halt,webhook", "Alerts and halts"], ["sandbox,snapshot,replica,branch,build", "Sandboxes and replicas"],
  ["board,callback,listener", "Board and callbacks"], ["engagement,policy,secret,credential", "Policy and secrets"], ["gap,stall,process.gap,agent,redaction", "Gaps and tampering"],
];
const verdicts = [["", "All verdicts"], ["allow", "Allowed"], ["hold", "Held"], ["deny", "Denied"], ["shed", "Shed"]];
const channels = [["", "All channels"],
  ...["target", "tooling", "dependency", "model", "board", "listener", "internet", "service", "target-egress", "forbidden"].map((name) => [name, name])];

const listOf = (text) => (text ? text.split(",") : []);

// eventBrowser is a feed beside the event that is chosen from it.
export function eventBrowser(scope) {
  const feedFor = feeds(scope);
  const inspect = inspector(scope);
  let feed = null;

  function choose(event) {
    feed.follow(!event && !document.querySelector(".view .follows").scrollTop);
    amend({ event });
  }
  const move = (by) => () => choose(step(feed.events, here().params.event, by));

  function draw(filter, chosen, tools, nothing) {
    feed = feedFor(filter);
    // Rows must not move under someone who is reading them.
    const onscroll = ({ target }) => (target.scrollTop > 0 ? feed.follow(false) : chosen || feed.behind || feed.follow(true));
    return h(".split",
      h(".column",
        h(".toolbar", tools, h("span.end"), followButton(feed)),
        h(".scroll.follows.events", { onscroll }, eventHeading(),
          !feed.loaded ? loading() : feed.events.length === 0 && !feed.hasOlder && nothing,
          feed.events.map((e) => eventRow(e, chosen, choose)),
          olderButton(feed, feed.events.length ? "Show older" : "None so far. Search further back"))),
      inspect(chosen, () => choose("")));
  }
  return { draw, keys: { j: move(1), k: move(-1), Escape: () => choose("") } };
}

export function timeline(scope) {
  const browser = eventBrowser(scope);

  function draw({ q = "", kind = "", verdict = "", channel = "", sandbox = "", event }) {
    const filtered = q || kind || verdict || channel || sandbox;
    return browser.draw({ search: q, kinds: listOf(kind), verdicts: listOf(verdict), channel, sandbox }, event, [
      searchField("Search events", q, (text) => amend({ q: text })),
      choice("Kind", kind, kinds.some(([value]) => value === kind) ? kinds : [...kinds, [kind, kind]], (value) => amend({ kind: value })),
      choice("Verdict", verdict, verdicts, (value) => amend({ verdict: value })),
      choice("Channel", channel, channels, (value) => amend({ channel: value })),
      choice("Sandbox", sandbox, sandboxOptions(sandbox), (value) => amend({ sandbox: value })),
    ], filtered ? empty("search", "No event matches", "Search finds whole words, and does not look in bodies.") : empty("timeline", "Nothing has happened yet", "Commands and traffic appear here as they are recorded."));
  }
  return { draw, keys: browser.keys };
}
