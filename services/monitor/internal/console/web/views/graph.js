// Turns VMs and their traffic into the map's two columns and the lines between them. Whatever would not
// be legible is folded into one row, and what most needs a look stays out of the folds.

import { counted, word } from "../format.js";

const siblingsShown = 6;
const hostsShown = 6;
const unfoldBy = 25;
const treeRows = 16;
const clusterFrom = 4;
const channelOrder = ["forbidden", "target", "service", "model", "tooling", "dependency", "board", "listener", "target-egress", "internet"];

export const verdicts = ["allow", "shed", "hold", "deny"];

const sum = (items, count) => items.reduce((total, item) => total + count(item), 0);
const byRank = (a, b) => b.rank - a.rank || a.label.localeCompare(b.label, "en", { numeric: true });
const worst = (traffic) => traffic.reduce((most, d) => Math.max(most, verdicts.indexOf(d.verdict)), -1);

// A row stands for the traffic of all that is folded into it.
function fold(key, label, items, depth) {
  return { key: `more ${key}`, opens: key, label, kind: "more", depth, traffic: items.flatMap((item) => item.all) };
}

// split never folds just one, which would save no room.
const split = (items, shown) => (items.length > shown + 1 ? [items.slice(0, shown), items.slice(shown)] : [items, []]);

function vmsOf({ sandboxes, replicas, destinations }) {
  const vms = new Map();
  for (const s of sandboxes) {
    const state = s.halt ? (s.halt.kill ? "killed" : "paused") : word(s.state);
    vms.set(s.id, { key: s.id, label: s.id, kind: s.parent ? "fork" : "sandbox", state, vm: s, traffic: [] });
  }
  for (const r of replicas) {
    const key = r.sandbox || `${r.branch}/${r.name}`;
    vms.set(key, { key, label: r.name, kind: "replica", state: word(r.state), vm: r, traffic: [] });
  }
  for (const d of destinations) {
    if (!vms.has(d.sandbox)) {
      vms.set(d.sandbox, { key: d.sandbox || "staging", label: d.replica || d.sandbox || "staging target", kind: d.replica || !d.sandbox ? "replica" : "sandbox", state: d.sandbox && "ended", traffic: [] });
    }
    vms.get(d.sandbox).traffic.push(d);
  }
  return vms;
}

function forest(vms) {
  const roots = [];
  for (const node of vms.values()) node.children = [];
  for (const node of vms.values()) {
    // Its parent may have been deleted.
    const ancestor = node.vm?.lineage?.findLast((id) => id !== node.key && vms.has(id));
    (ancestor ? vms.get(ancestor).children : roots).push(node);
  }
  const total = (node) => {
    node.children.forEach(total);
    node.children.sort(byRank);
    node.all = [...node.traffic, ...node.children.flatMap((child) => child.all)];
    node.size = 1 + sum(node.children, (child) => child.size);
    const own = node.state === "ended" ? -1 : (["paused", "failed", "lost"].includes(node.state) ? 8 : 0) + 1 + worst(node.traffic);
    node.rank = Math.max(own, node.children[0]?.rank ?? -1);
  };
  roots.forEach(total);
  return roots.sort(byRank);
}

function sourceRows(vms, unfolded) {
  const rows = [];
  const add = (key, nodes, depth, noun, room) => {
    const [shown, rest] = split(nodes, (rows.length < room ? siblingsShown : 0) + unfoldBy * (unfolded.get(key) ?? 0));
    for (const node of shown) {
      rows.push({ ...node, depth });
      add(`under ${node.key}`, node.children, depth + 1, ["fork"], room + (unfolded.has(key) ? unfoldBy : 0));
    }
    if (rest.length) rows.push(fold(key, counted(sum(rest, (node) => node.size), ...noun.map((text) => (shown.length ? `more ${text}` : text))), rest, depth));
  };
  const roots = forest(vms);
  for (const [title, noun, nodes] of [
    ["Sandboxes", ["sandbox", "sandboxes"], roots.filter((node) => node.kind !== "replica")],
    ["Replicas", ["replica"], roots.filter((node) => node.kind === "replica")],
  ]) {
    if (nodes.length === 0) continue;
    rows.push({ key: title, label: title, kind: "heading", size: sum(nodes, (node) => node.size), traffic: [] });
    add(`all ${title}`, nodes, 0, noun, rows.length + treeRows);
  }
  return rows;
}

function clusterOf(host) {
  if (/^[\d.]+$/.test(host)) return host.replace(/\d+$/, "0/24");
  if (host.includes(":")) return `${host.split(":").slice(0, 3).join(":")}:…`;
  return `*.${host.split(".").slice(-2).join(".")}`;
}

function destinationRows(destinations, replicaNames, unfolded) {
  const rows = [];
  const add = (key, items, depth, room) => {
    const [shown, rest] = split(items.sort(byRank), room + unfoldBy * (unfolded.get(key) ?? 0));
    for (const item of shown) {
      const open = item.hosts && unfolded.has(item.key);
      rows.push({ ...item, depth, traffic: open ? [] : item.all });
      if (open) add(item.key, item.hosts, depth + 1, 0);
    }
    if (rest.length) rows.push(fold(key, counted(sum(rest, (item) => item.size), "more host"), rest, depth));
  };
  const place = (channel) => (channelOrder.includes(channel) ? channelOrder.indexOf(channel) : channelOrder.length);
  for (const [channel, traffic] of [...Map.groupBy(destinations, (d) => d.channel)].sort(([a], [b]) => place(a) - place(b))) {
    const item = (label, all, more) => ({ key: `${channel} ${label}`, label, all, rank: worst(all), size: 1, ...more });
    const hosts = [...Map.groupBy(traffic, (d) => d.host)].map(([host, all]) => item(host, all, { kind: replicaNames.has(host) ? "replica" : "host", host }));
    const items = [...Map.groupBy(hosts, ({ kind, host }) => (kind === "replica" ? host : clusterOf(host)))].flatMap(([name, like]) =>
      (like.length < clusterFrom || hosts.length <= hostsShown ? like : item(name, like.flatMap(({ all }) => all), { key: `${channel} in ${name}`, kind: "cluster", hosts: like, size: like.length })));
    rows.push({ key: `channel ${channel}`, label: channel || "no channel", kind: "heading", size: hosts.length, traffic: [] });
    add(`rest of ${channel}`, items, 0, hostsShown);
  }
  return rows;
}

// narrowed keeps the VMs or the hosts that have some text in their names, and what they spoke with.
function narrowed(data, text) {
  const has = (...names) => names.some((name) => name?.toLowerCase().includes(text));
  const destinations = data.destinations.filter((d) => has(d.host, d.sandbox, d.replica));
  const spoke = new Set(destinations.map((d) => d.sandbox));
  return { destinations, sandboxes: data.sandboxes.filter((s) => has(s.id) || spoke.has(s.id)), replicas: data.replicas.filter((r) => has(r.name) || spoke.has(r.sandbox)) };
}

// graph takes sandboxes, replicas and destinations as the API has them, and how often each fold has been opened.
export function graph(data, unfolded, text = "") {
  const replicaNames = new Set(data.replicas.flatMap((r) => [r.name, r.address, ...r.aliases]));
  if (text) data = narrowed(data, text.toLowerCase());
  const sources = sourceRows(vmsOf(data), unfolded);
  const targets = destinationRows(data.destinations, replicaNames, unfolded);
  const rowOf = new Map(targets.flatMap((row, i) => row.traffic.map((d) => [d, i])));
  const lines = sources.flatMap((row, from) => [...Map.groupBy(row.traffic, (d) => rowOf.get(d))].map(([to, traffic]) =>
    ({ from, to, verdict: verdicts[Math.max(0, worst(traffic))], count: sum(traffic, (d) => Number(d.count)) })));
  for (const row of [...sources, ...targets]) {
    row.counts = Object.fromEntries(verdicts.map((verdict) => [verdict, sum(row.traffic, (d) => (d.verdict === verdict ? Number(d.count) : 0))]));
  }
  return { sources, targets, lines: lines.sort((a, b) => verdicts.indexOf(a.verdict) - verdicts.indexOf(b.verdict)) };
}
