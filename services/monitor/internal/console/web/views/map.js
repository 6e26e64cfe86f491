// Sandboxes, their forks and the replicas on the left; where their traffic went on the right.

import { h, redraw } from "../dom.js";
import { counted, left, number, stamp, word } from "../format.js";
import { halt, mayResume, resume } from "../halt.js";
import { icon } from "../icons.js";
import { dot, empty, facts, iconButton, loading, pill, searchField, section, toneOf } from "../parts.js";
import { amend, to } from "../route.js";
import { mayAct, store } from "../store.js";
import { clip } from "../text.js";
import { graph, verdicts } from "./graph.js";

const maxDestinations = 20_000;
const maxBranches = 32;
const maxLines = 1500;
const icons = { cluster: "more" };
const meanings = { allow: "allowed", shed: "shed", hold: "held", deny: "denied" };

export function map(scope) {
  const { engagement } = scope;
  const unfolded = new Map();
  let destinations = null;
  let replicas = [];
  let branches = [];
  let pointed = "";
  let last = { inputs: [] };

  scope.poll(3000, async () => {
    destinations = await scope.list("ListDestinations", "destinations", { engagement }, maxDestinations);
  });
  scope.poll(5000, async () => {
    branches = (await scope.list("ListBranches", "branches", { engagement })).map(({ name }) => name).sort((a, b) => (b === "main") - (a === "main"));
    const found = [];
    for (const branch of branches.slice(0, maxBranches)) {
      try {
        found.push(...(await scope.read("ListReplicas", { engagement, branch })).replicas);
      } catch (error) {
        if (error.code !== "NotFound") throw error; // It has just been deleted.
      }
    }
    replicas = found;
  });

  function drawn(text) {
    const inputs = [store.sandboxes, replicas, destinations, text];
    if (inputs.some((input, i) => input !== last.inputs[i])) last = { inputs, ...graph({ sandboxes: store.sandboxes, replicas, destinations }, unfolded, text) };
    return last;
  }

  function onclick(row) {
    if (row.kind !== "more" && row.kind !== "cluster") return amend({ node: row.key });
    if (row.opens) unfolded.set(row.opens, (unfolded.get(row.opens) ?? 0) + 1);
    else if (!unfolded.delete(row.key)) unfolded.set(row.key, 1);
    last = { inputs: [] };
    return redraw();
  }

  function point(key) {
    pointed = key;
    redraw();
  }

  const counts = (row) => verdicts.map((verdict) => row.counts[verdict] > 0 &&
    h("span.count", { class: toneOf(verdict), role: "img", title: meanings[verdict], "aria-label": `${row.counts[verdict]} ${meanings[verdict]}` }, number(row.counts[verdict])));

  function node(row, chosen, dim) {
    if (row.kind === "heading") return h("h3.node", { key: row.key }, row.label, h("span.note", number(row.size)));
    const [enter, leave] = [() => point(row.key), () => point("")];
    return h("button.node", {
      key: row.key, type: "button", class: dim ? `${row.kind} dim` : row.kind, vars: { depth: Math.min(row.depth, 6) }, "aria-current": row.key === chosen,
      "aria-expanded": row.kind === "cluster" ? unfolded.has(row.key) : null,
      onclick: () => onclick(row), onpointerenter: enter, onpointerleave: leave, onfocus: enter, onblur: leave,
    }, icon(icons[row.kind] ?? row.kind), h("bdi.label", clip(row.label, 260)),
    row.kind === "cluster" && h("span.muted", counted(row.size, "host")),
    row.vm?.branch && row.vm.branch !== "main" && h("span.tag", row.vm.branch),
    h("span.end"), counts(row), row.state && (["running", "ready"].includes(row.state) ? dot(row.state) : pill(row.state)));
  }

  // Its units are rows down, and hundredths of the gap across.
  const line = (one, dim) => h("path", {
    class: `${toneOf(one.verdict)} ${one.verdict}${dim ? " dim" : ""}`, "stroke-width": Math.min(4, 1 + Math.log10(one.count || 1) * 0.7).toFixed(1),
    d: `M0 ${one.from + 0.5}C50 ${one.from + 0.5} 50 ${one.to + 0.5} 100 ${one.to + 0.5}`,
  });

  function panel(row) {
    const { vm = {} } = row;
    const sandbox = row.host ? "" : row.traffic[0]?.sandbox ?? vm.id ?? vm.sandbox;
    const paused = store.halts.find((one) => sandbox && one.target.sandbox === sandbox);
    const busiest = row.traffic.toSorted((a, b) => verdicts.indexOf(b.verdict) - verdicts.indexOf(a.verdict) || b.count - a.count).slice(0, 50);
    return h("aside.inspector", { key: row.key, "aria-label": "Details" },
      h("header", h("h2.mono", h("bdi", row.label)), iconButton("close", "Close", () => amend({ node: "" }))),
      h(".scroll.padded",
        h(".buttons", h("a.button", { href: to("timeline", { sandbox, q: row.host }) }, "Timeline"),
          vm.id && h("a.button", { href: to("trajectories", { sandbox }) }, "Trajectory"),
          vm.id && mayAct() && !paused?.kill && [
            paused && mayResume(paused) ? h("button", { type: "button", onclick: () => resume(scope, paused) }, icon("resume"), "Resume…")
              : h("button", { type: "button", onclick: () => halt("Pause", scope, sandbox) }, icon("pause"), "Pause"),
            h("button.kill", { type: "button", onclick: () => halt("Kill", scope, sandbox) }, icon("kill"), "Kill")]),
        facts([
          ["State", pill(row.state)], ["Why", (vm.halt?.reason || vm.stateReason) && h("bdi", vm.halt?.reason || vm.stateReason)], ["Fork of", vm.parent], ["Branch", vm.branch], ["Template", vm.template],
          ["Host", vm.node], ["Isolation", vm.node && word(vm.isolation)], ["Identity", vm.identity], ["Address", vm.address],
          ["Created", vm.createTime && stamp(vm.createTime)], ["Ends in", vm.expireTime && !vm.halt && left(vm.expireTime)],
          ...Object.entries(vm.metadata ?? {}).map(([key, value]) => [h("bdi.mono", key), h("bdi", value)]),
        ]),
        busiest.length > 0 && section("Traffic", busiest.length < row.traffic.length && `${busiest.length} of ${number(row.traffic.length)}`,
          busiest.map((d) => h("a.traffic", { href: to("timeline", { sandbox: d.sandbox, event: d.lastId }) },
            h("bdi.mono", row.host ? d.replica || d.sandbox : d.host), h("span.muted.end", number(d.count)), pill(d.verdict))))));
  }

  function draw({ q = "", node: chosen }) {
    if (!destinations || !store.sandboxes) return loading();
    const { sources, targets, lines } = drawn(q);
    const all = [...sources, ...targets];
    const focus = all.find((row) => row.key === pointed && row.traffic.length > 0) ?? all.find((row) => row.key === chosen);
    const lit = new Set(lines.filter(({ from, to: i }) => sources[from] === focus || targets[i] === focus));
    const near = new Set([focus, ...[...lit].flatMap(({ from, to: i }) => [sources[from], targets[i]])]);
    const column = (label, rows) => h(".nodes", { role: "group", "aria-label": label }, rows.map((row) => node(row, chosen, focus && !near.has(row))));
    const height = Math.max(sources.length, targets.length);
    const partial = destinations.more || store.sandboxes.more || branches.length > maxBranches || lines.length > maxLines;
    const open = all.find((row) => row.key === chosen && row.kind !== "heading");
    return h(".split",
      h(".column",
        h(".toolbar", searchField("Find a sandbox or a host", q, (text) => amend({ q: text })),
          partial && pill("too many to show all", "warn"), h("span.end"),
          ["allow", "hold", "deny"].map((verdict) => h("span.legend", { class: `${toneOf(verdict)} ${verdict}` }, meanings[verdict]))),
        h(".scroll.canvas", height === 0
          ? empty("map", q ? "Nothing has that name" : "No sandboxes yet", !q && "Sandboxes, forks and replicas appear here, with every host that they reach or are kept from.")
          : h(".graph", { vars: { rows: height } }, column("Sources", sources),
            h("svg", { viewBox: `0 0 100 ${height}`, preserveAspectRatio: "none", "aria-hidden": true },
              (lines.length > maxLines && focus ? [...lit] : lines.slice(-maxLines)).map((one) => line(one, focus && !lit.has(one)))),
            column("Destinations", targets)))),
      open && panel(open));
  }
  return { draw, keys: { Escape: () => amend({ node: "" }) } };
}
