// A tenant's engagements, with those that need a person first.

import { h } from "../dom.js";
import { counted, left, stamp, word } from "../format.js";
import { icon } from "../icons.js";
import { empty, loading, pill, searchField } from "../parts.js";
import { amend, link } from "../route.js";
import { holdCount, isOver, newAlertCount, store } from "../store.js";

const maxRows = 500;

const badge = (count, name, tone, noun) => count > 0 && h("span.badge", { class: tone, role: "img", title: counted(count, noun), "aria-label": counted(count, noun) },
  icon(name), count > 99 ? "99+" : count);
export const holdBadge = (name) => badge(holdCount(name), "hold", "warn", "waiting hold");
export const alertBadge = (name) => badge(newAlertCount(name), "alert", "bad", "new alert");

const order = ["paused", "running", "expired", "killed", "closing", "closed"];
const tile = (label, count, tone) => h(".tile", { class: count > 0 && tone }, h("span", label), h("strong", count));

export function engagements({ tenant }) {
  function row(e) {
    const href = (view) => link({ tenant, engagement: e.name, view });
    const count = (view, shown) => h("td", shown ? h("a", { href: href(view) }, shown) : h("span.muted", "–"));
    return h("tr", { key: e.name },
      h("td", h("a.name", { href: href("") }, e.name)), h("td", pill(word(e.state))),
      count("holds", holdBadge(e.name)), count("alerts", alertBadge(e.name)),
      h("td", e.environment), h("td", h("bdi", e.authorizedBy)),
      h("td", { title: stamp(e.expireTime) }, new Date(e.expireTime) > Date.now() && !isOver(e) ? `in ${left(e.expireTime)}` : stamp(e.expireTime)));
  }

  function draw({ q = "" }) {
    const all = store.engagements;
    if (!all) return loading();
    if (all.length === 0) return empty("grid", "No engagements yet", ["Create one with ", h("code", "firebreak engagement create -f FILE"), "."]);
    const found = all.filter((e) => e.name.includes(q.toLowerCase())).sort((a, b) => order.indexOf(word(a.state)) - order.indexOf(word(b.state)));
    const inState = (state) => all.filter((e) => word(e.state) === state).length;
    const total = (count) => all.reduce((sum, e) => sum + (isOver(e) ? 0 : count(e.name)), 0);
    return h(".scroll.page",
      h(".tiles", tile("Running", inState("running")), tile("Paused", inState("paused"), "warn"), tile("Holds waiting", total(holdCount), "warn"), tile("New alerts", total(newAlertCount), "bad")),
      h(".card",
        h(".toolbar", searchField("Find an engagement", q, (text) => amend({ q: text })),
          h("span.muted.end", found.length > maxRows || all.more ? `The first ${Math.min(maxRows, found.length)}` : counted(found.length, "engagement"))),
        h("table", h("thead", h("tr", ["Name", "State", "Holds", "New alerts", "Environment", "Authorised by", "Expires"].map((name) => h("th", name)))),
          h("tbody", found.slice(0, maxRows).map(row)))));
  }
  return { draw };
}
