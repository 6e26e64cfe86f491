// What the whole page knows: who is signed in, the tenant's engagements, and what in them needs a person.

import { word } from "./format.js";

const sweepSize = 6;
const maxNewAlerts = 100;
// A query with no bound has every host drain its spool first, which no poll should. The first event is the engagement's creation.
const first = 1;

export const store = {
  user: null,
  tenants: [],
  tenant: "",
  engagements: null,
  halts: [],
  // By engagement: its pending holds, and the ids of its latest alerts.
  holds: new Map(),
  alerts: new Map(),
  // Those of the engagement on show.
  sandboxes: null,
  // By the id of a halt: the hosts that its log says did not confirm it, and have not enforced it since.
  unconfirmed: new Map(),
};

export const isPlatform = () => store.user.role === "ROLE_PLATFORM";
// The scheduler decides. This only spares an auditor the buttons.
export const mayAct = () => store.user.role !== "ROLE_AUDITOR";

export const engagementNamed = (name) => store.engagements?.find((e) => e.name === name);
export const isOver = (e) => ["closing", "closed"].includes(word(e.state));

const seenKey = (name) => `alerts seen in ${store.tenant}/${name} of ${engagementNamed(name)?.createTime}`;
export const lastSeenAlert = (name) => Number(localStorage.getItem(seenKey(name)));
export const seeAlerts = (name, id) => localStorage.setItem(seenKey(name), Math.max(id, lastSeenAlert(name)));

export const holdCount = (name) => store.holds.get(name)?.length ?? 0;

export function newAlertCount(name) {
  const seen = lastSeenAlert(name);
  return store.alerts.get(name)?.filter((id) => id > seen).length ?? 0;
}

async function readHolds(scope, engagement) {
  store.holds.set(engagement, await scope.list("ListHolds", "holds", { engagement }));
}

async function readAlerts(scope, engagement) {
  const had = store.alerts.get(engagement) ?? [];
  const reply = await scope.read("QueryEvents", { engagement, kinds: ["alert"], omitData: true, pageSize: maxNewAlerts, afterId: had[0] ?? first });
  store.alerts.set(engagement, [...reply.events.map((e) => Number(e.id)), ...had].slice(0, maxNewAlerts));
}

// watchTenant looks at a few of the other engagements at a time, so that many cost no more than a few.
export function watchTenant(scope, onShow) {
  Object.assign(store, { tenant: scope.tenant, engagements: null, halts: [], holds: new Map(), alerts: new Map() });
  let next = 0;
  const sweep = scope.poll(3000, async () => {
    const others = (store.engagements ?? []).filter((e) => !isOver(e) && e.name !== onShow());
    for (let i = 0; i < Math.min(sweepSize, others.length); i++) {
      const { name } = others[next++ % others.length];
      await Promise.all([readHolds(scope, name), readAlerts(scope, name)]);
    }
  });
  scope.poll(2000, async () => {
    const fresh = !store.engagements;
    store.engagements = await scope.list("ListEngagements", "engagements");
    for (const e of store.engagements.filter(isOver)) store.holds.delete(e.name);
    if (fresh) sweep();
  });
  scope.poll(2000, async () => {
    store.halts = (await scope.read("ListHalts")).halts;
  });
  if (isPlatform()) {
    scope.poll(30_000, async () => {
      store.tenants = await scope.list("ListTenants", "tenants");
    });
  }
}

// The log tells every operator of a silent host, and not just the one who asked for the halt. The monitor's own have no other way.
async function readUnconfirmed(scope) {
  const latest = async (kind) => (await scope.read("QueryEvents", { engagement: scope.engagement, kinds: [kind], omitData: true, afterId: first })).events;
  const outcomes = store.halts.length > 0 ? (await latest("halt.outcome")).filter((e) => e.halt.unacknowledged.length > 0) : [];
  const enforced = new Set(outcomes.length > 0 ? (await latest("halt.enforce")).map((e) => `${e.halt.halt.id} ${e.producer}`) : []);
  store.unconfirmed = new Map(outcomes.reverse().map(({ halt: { halt, unacknowledged } }) =>
    [halt.id, unacknowledged.filter((host) => !["proxy", "nodeagent"].every((role) => enforced.has(`${halt.id} ${role}/${host}`)))]));
}

export function watchEngagement(scope) {
  const { engagement } = scope;
  Object.assign(store, { sandboxes: null, unconfirmed: new Map() });
  if (!engagement) return;
  scope.poll(1000, () => readHolds(scope, engagement));
  scope.poll(2000, () => readAlerts(scope, engagement));
  scope.poll(2000, () => readUnconfirmed(scope));
  scope.poll(3000, async () => {
    store.sandboxes = await scope.list("ListSandboxes", "sandboxes", { engagement });
  });
}

// sandboxOptions includes the one that is chosen, though it has ended or is a replica's VM.
export function sandboxOptions(chosen) {
  const ids = new Set([chosen, ...(store.sandboxes ?? []).slice(0, 1000).map((s) => s.id)].filter(Boolean).sort());
  return [["", "All sandboxes"], ...[...ids].map((id) => [id, id])];
}
