// What surrounds every view: the engagements at the side, the kill switch, and word of stale data.

import { dialog } from "./dialog.js";
import { h } from "./dom.js";
import { capital, clock, joined, left, word } from "./format.js";
import { halt, haltBanners } from "./halt.js";
import { icon } from "./icons.js";
import { showKeys } from "./keys.js";
import { choice, dot, empty, iconButton, pill } from "./parts.js";
import { link } from "./route.js";
import { health } from "./scope.js";
import { brand } from "./signin.js";
import { engagementNamed, holdCount, isOver, isPlatform, mayAct, newAlertCount, store } from "./store.js";
import { switchTheme } from "./theme.js";
import { alerts } from "./views/alerts.js";
import { board } from "./views/board.js";
import { callbacks } from "./views/callbacks.js";
import { alertBadge, holdBadge } from "./views/engagements.js";
import { holds } from "./views/holds.js";
import { map } from "./views/map.js";
import { terms } from "./views/terms.js";
import { timeline } from "./views/timeline.js";
import { trajectories } from "./views/trajectories.js";

const maxListed = 200;

// Each `open` takes a Scope, and returns draw(params) and perhaps its own keys.
export const tabs = [
  { name: "timeline", icon: "timeline", open: timeline },
  { name: "holds", icon: "hold", open: holds, badge: holdBadge },
  { name: "alerts", icon: "alert", open: alerts, badge: alertBadge },
  { name: "map", icon: "map", open: map },
  { name: "trajectories", icon: "trajectory", open: trajectories },
  { name: "board", icon: "board", open: board },
  { name: "callbacks", icon: "callback", open: callbacks },
  { name: "scope", icon: "scope", open: terms },
];

function sidebar({ scope, tab }, signOut) {
  const { tenant } = scope;
  const listed = (store.engagements ?? []).filter((e) => !isOver(e) || e.name === scope.engagement).slice(0, maxListed);
  const tenants = [...new Set([tenant, ...store.tenants.map((t) => t.name)])].sort();
  return h("nav.sidebar", { "aria-label": "Engagements" },
    brand(),
    isPlatform() && tenants.length > 1 && choice("Tenant", tenant, tenants.map((name) => [name, name]), (name) => location.assign(link({ tenant: name }))),
    h("a.place", { href: link({ tenant }), "aria-current": !scope.engagement && "page" }, icon("grid"), h("span", "All engagements")),
    listed.length > 0 && h("h2", "Open"),
    h(".scroll", listed.map((e) => h("a.place", { key: e.name, href: link({ tenant, engagement: e.name, view: tab?.name }), "aria-current": e.name === scope.engagement && "page" },
      dot(word(e.state)), h("span", e.name), holdBadge(e.name), alertBadge(e.name)))),
    h("footer",
      h(".user", { title: store.user.id }, h("strong", capital(word(store.user.role))), h("span.muted", tenant)),
      iconButton("keys", "Keys", showKeys), iconButton("theme", "Dark or light", switchTheme), iconButton("leave", "Sign out", signOut)));
}

function header(scope, state) {
  const e = engagementNamed(scope.engagement);
  const refusal = !mayAct() && "An auditor can only read";
  const button = (call, name, key) => h("button", { type: "button", class: name, disabled: Boolean(refusal), title: refusal || `Shift ${key}`, "aria-keyshortcuts": `Shift+${key}`, onclick: () => halt(call, scope) }, icon(name), call);
  return h("header.top",
    h("h1", scope.engagement || "Engagements"),
    e && pill(word(e.state)),
    h("span.about", e && joined([e.environment, `policy v${e.policyVersion}`, !isOver(e) && new Date(e.expireTime) > Date.now() && `expires in ${left(e.expireTime)}`], " · ")),
    h("span.health", { role: "status" }, h("span.dot", { class: { live: "good", stale: "warn", lost: "bad" }[state] }), { live: "Live", stale: "Stale", lost: "Disconnected" }[state]),
    button("Pause", "pause", "P"), button("Kill", "kill", "K"));
}

const staleBanner = ({ state, cause, since }) => state !== "live" && h(".banner.stale", { key: "stale", class: state === "lost" ? "bad" : "warn", role: "alert" }, icon("alert"),
  h("p", h("strong", state === "lost" ? "Connection lost" : "Not up to date"), ": ", h("bdi", cause), `. What you see may be as old as ${clock(since)} UTC. Trying again.`));

// A view that fails must not stop the page, which would go on saying Live with no way to halt.
function drawView(view, params) {
  try {
    view.failed = false;
    return view.draw(params);
  } catch (error) {
    view.failed = true;
    return empty("alert", "This view has failed", `${error}. The other views, Pause and Kill still work.`);
  }
}

export function shell(view, params, signOut) {
  const { scope, tab } = view;
  const missing = scope.engagement && store.engagements && !store.engagements.more && !engagementNamed(scope.engagement);
  const status = missing ? { state: "live" } : health();
  const waiting = (store.engagements ?? []).reduce((sum, e) => sum + holdCount(e.name) + (isOver(e) ? 0 : newAlertCount(e.name)), 0);
  const title = joined([status.state === "lost" ? "(disconnected)" : waiting && `(${waiting})`, scope.engagement && `${scope.engagement} ·`, "Firebreak"]);
  if (document.title !== title) document.title = title;
  return h(".shell", { key: "shell" },
    sidebar(view, signOut),
    h("main",
      header(scope, status.state),
      tab && h("nav.tabs", { "aria-label": "Views" }, tabs.map((one) =>
        h("a", { href: link({ ...scope, view: one.name }), "aria-current": one === tab && "page" }, icon(one.icon), capital(one.name), one.badge?.(scope.engagement)))),
      h(".banners", staleBanner(status), haltBanners(scope)),
      h(".view", { key: link({ ...scope, view: tab?.name }), "data-view": tab?.name ?? "engagements" },
        missing ? empty("search", "No such engagement", `The tenant ${scope.tenant} has none named ${scope.engagement}.`) : drawView(view, params))),
    dialog());
}
