// Signs in, and then keeps the page in step with its address.

import * as api from "./api.js";
import { closeDialog } from "./dialog.js";
import { redraw, show } from "./dom.js";
import { halt } from "./halt.js";
import { listen, showKeys } from "./keys.js";
import { amend, here, link } from "./route.js";
import { Scope, refreshAll } from "./scope.js";
import { shell, tabs } from "./shell.js";
import { signInPage } from "./signin.js";
import { store, watchEngagement, watchTenant } from "./store.js";
import { engagements } from "./views/engagements.js";

// The tenant's, the engagement's and the view's, each of which ends with those before it.
let levels = [];
let view = null;

function endFrom(depth) {
  for (const level of levels.splice(depth)) level.scope.end();
}

function enter(depth, name, scope, start) {
  if (levels[depth]?.name === name) return;
  endFrom(depth);
  levels.push({ name, scope });
  start(scope);
}

function arrive() {
  const place = here();
  if (place.params.ticket) {
    useTicket(place.params.ticket);
    return;
  }
  if (!store.user) return;
  const tenant = place.tenant || store.user.tenant;
  const tab = place.engagement ? tabs.find(({ name }) => name === place.view) ?? tabs[0] : null;
  enter(0, tenant, new Scope(tenant), (scope) => watchTenant(scope, () => here().engagement));
  enter(1, place.engagement, new Scope(tenant, place.engagement), watchEngagement);
  enter(2, tab?.name ?? "", new Scope(tenant, place.engagement), (scope) => (view = { scope, tab, ...(tab?.open ?? engagements)(scope) }));
  redraw();
}

async function begin() {
  store.user = (await api.act("GetConsoleUser", {})).token;
  endFrom(0);
  arrive();
  show(() => shell(view, here().params, signOut));
}

async function signIn(credential) {
  await api.signIn(credential);
  await begin();
}

function leave(message = "") {
  store.user = null;
  endFrom(0);
  closeDialog();
  show(signInPage(message, signIn));
}

const signOut = () => api.signOut().catch(() => {}).then(() => leave());
const carryOn = (message) => (api.mayHaveSession() ? begin().catch((error) => leave(message ?? error.message)) : leave(message));

function useTicket(ticket) {
  amend({ ticket: "" });
  signIn({ ticket }).catch((error) => carryOn(error.message));
}

api.session.onEnd = (message) => store.user && leave(message);
addEventListener("hashchange", arrive);
// Another tab has signed in or out, perhaps as someone else.
addEventListener("storage", (event) => event.key === "proof" && carryOn());
document.addEventListener("visibilitychange", () => document.hidden || refreshAll());
setInterval(() => store.user && redraw(), 1000);

listen(() => {
  if (!store.user) return {};
  const { scope } = view;
  return {
    ...Object.fromEntries(scope.engagement ? tabs.map(({ name }, i) => [i + 1, () => location.assign(link({ ...scope, view: name }))]) : []),
    0: () => location.assign(link({ tenant: scope.tenant })),
    "/": () => document.querySelector(".search input")?.focus(),
    "?": showKeys,
    P: () => halt("Pause", scope),
    K: () => halt("Kill", scope),
    ...(!view.failed && view.keys), // They would act on what is not on the screen.
  };
});

if (here().params.ticket) arrive();
else carryOn();
