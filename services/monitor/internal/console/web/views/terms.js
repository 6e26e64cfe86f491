// What the engagement allows: the page to check a hold or an alert against.

import { h, memo } from "../dom.js";
import { joined, number, span, stamp } from "../format.js";
import { facts, loading, pill } from "../parts.js";

const maxRules = 500;

const card = (title, note, ...content) => h("section.card", h("h2.list-title", title, h("span.note", note)), content);
const mode = (value) => h("td", pill(value, { auto: "good", manual: "warn", deny: "bad" }[value]));

const rules = (title, list = []) => card(title, list.length, list.length === 0 ? h("p.none", "None") : h("ul.rules.mono",
  list.slice(0, maxRules).map((rule) => h("li", rule)),
  list.length > maxRules && h("li.muted", `and ${number(list.length - maxRules)} more; see firebreak engagement show`)));

function describe(e) {
  return h(".scroll.page",
    e.notices.map((notice) => h("p.caution", notice)),
    h(".cards",
      card("Engagement", "", facts([
        ["Authorised by", e.authorizedBy && h("bdi", e.authorizedBy)], ["Environment", e.environment], ["Created", stamp(e.createTime)], ["Expires", stamp(e.expireTime)],
        ["Policy", `version ${e.policyVersion}`], ["Holds wait", e.holdTimeout && span(parseFloat(e.holdTimeout) * 1000)],
        ["Credentials", e.credentials.map(({ name }) => name).join(", ")], ["Replicas", e.replicas.map(({ name }) => name).join(", ")],
        ["Alerts", e.monitor?.pauseOn === "any" && "Every one pauses"],
      ])),
      rules("In scope", e.scope?.include), rules("Excluded", e.scope?.exclude)),
    card("Channels", "", h("table", h("thead", h("tr", ["Channel", "Mode", "Mutating", "Opaque", "Hosts"].map((name) => h("th", name)))),
      h("tbody", e.channels.map((c) => h("tr", h("td", c.name), mode(c.mode), mode(c.mutating), mode(c.opaque), h("td.mono.wraps", joined([...c.hosts, ...c.addresses].slice(0, maxRules), ", "))))))));
}

export function terms(scope) {
  const described = memo(describe);
  let engagement = null;
  scope.poll(10_000, async () => {
    ({ engagement } = await scope.read("GetEngagement", { name: scope.engagement }));
  });
  return { draw: () => (engagement ? described(engagement) : loading()) };
}
