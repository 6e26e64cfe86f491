// All of one event, with its bodies.

import { h, memo, redraw } from "./dom.js";
import { capital, counted, joined, size, stamp, word } from "./format.js";
import { content, facts, iconButton, loading, pill, problem, sandboxLink, section, witnessOf } from "./parts.js";
import { to } from "./route.js";
import { commandLine } from "./summary.js";
import { bytesOf, clip } from "./text.js";

const maxShownBytes = 64 << 10;

// lookUp returns a function that gives the events with some ids, once they have come.
export function lookUp(scope, omitData) {
  let last = null;
  return (ids) => {
    if (last?.key === String(ids) && !(last.retryAt < Date.now())) return last;
    const asked = (last = { key: String(ids), events: ids.length ? null : [], error: last?.key === String(ids) && last.error });
    if (ids.length) {
      scope.list("QueryEvents", "events", { engagement: scope.engagement, ids, omitData, oldestFirst: true })
        .then((events) => Object.assign(asked, { events, error: "" }), (error) => Object.assign(asked, { error: error.message, retryAt: Date.now() + 3000 }))
        .then(redraw);
    }
    return last;
  };
}

const label = (name) => capital(name.replace(/([a-z])([A-Z])|_/g, "$1 $2").toLowerCase()).replace(/^(Url|Id|Pid|Uid|Api)$/, (short) => short.toUpperCase());

// It goes by the form of a detail, so a kind that it has never heard of is shown whole.
function detailFacts(detail, prefix = "") {
  return Object.entries(detail).flatMap(([name, value]) => {
    if (value?.constructor === Object) return detailFacts(value, `${prefix}${name} `);
    if (name === "durationMicros") return [["Duration", value > 0 && h("span.mono", `${(value / 1000).toFixed(1)} ms`)]];
    if (Array.isArray(value)) value = name === "argv" ? commandLine(value) : value.map((item) => (typeof item === "object" ? JSON.stringify(item) : item)).join(", ");
    if (/^[A-Z]+_STATE_[A-Z_]+$/.test(value) && name === "state") value = word(value);
    const meant = name === "exitCode" ? word(detail.state) === "exited" : value && value !== "0" && value !== "unspecified";
    return [[label(prefix + name), meant && h("bdi.mono", clip(value === true ? "yes" : String(value), 8192))]];
  });
}

function bodySection(b) {
  const bytes = bytesOf(b.data).slice(0, maxShownBytes);
  const note = joined([size(b.size), !b.removed && bytes.length < b.size && `the first ${size(bytes.length)}`], ", ");
  return section(label(b.name), note,
    b.removed ? h("p.muted", "Its data has been redacted, or has expired.") : bytes && content(bytes),
    h("p.hash.mono", { title: b.sha256 }, `sha256 ${b.sha256}`));
}

function describe(e) {
  const hold = e.hold?.id || e.exchange?.hold;
  const detail = Object.values(e).find((value) => value?.constructor === Object);
  return [
    facts([
      ["Time", stamp(e.time)],
      [e.replica ? "Replica" : "Sandbox", sandboxLink(e.sandbox, e.replica || e.sandbox)],
      ["Branch", e.branch !== "main" && e.branch],
      ["Verdict", pill(e.verdict)],
      ["Reason", e.reason && h("bdi", e.reason)],
      ["Destination", e.destination && h("bdi.mono", e.destination)],
      ["Channel", e.channel],
      ["Stands for", e.count > 1 && counted(e.count, "attempt")],
      ["Serving", e.serving.join(", ")],
      ["Policy", e.policyVersion && `version ${e.policyVersion}`],
      ["Asked by", e.actor && h("span.mono", e.actor)],
      ["Witness", witnessOf(e)],
      ["Hold", hold && h("a.mono", { href: to("holds", { id: hold }) }, hold)],
      ["Alert", e.kind === "alert" && h("a", { href: to("alerts", { id: e.id }) }, "Show its evidence")],
    ]),
    detail && section("Detail", "", facts(detailFacts(detail))),
    e.bodies.map(bodySection),
  ];
}

// eventDetail returns a function that describes the event with an id.
export function eventDetail(scope) {
  const find = lookUp(scope, false);
  const described = memo(describe);
  return (id) => {
    const { events, error } = find([id]);
    const e = events?.[0];
    return { kind: e?.kind, body: e ? described(e) : problem(events ? "The log has no such event." : error) || loading() };
  };
}

// inspector is eventDetail, in a panel at the side.
export function inspector(scope) {
  const detail = eventDetail(scope);
  return (id, onclose) => {
    if (!/^\d{1,18}$/.test(id ?? "")) return null;
    const { kind, body } = detail(id);
    return h("aside.inspector", { key: id, "aria-label": "Event" },
      h("header", h("h2", kind ?? "Event", h("span.note", `#${id}`)), iconButton("close", "Close", onclose)),
      h(".scroll.padded", { tabindex: 0 }, body));
  };
}
