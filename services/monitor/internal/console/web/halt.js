// Pause, resume and kill, and the banners that say what is halted and who has not confirmed it.

import { ask } from "./dialog.js";
import { h, redraw } from "./dom.js";
import { ago, capital, counted } from "./format.js";
import { icon } from "./icons.js";
import { field, iconButton } from "./parts.js";
import { link } from "./route.js";
import { isPlatform, mayAct, store } from "./store.js";
import { targetName } from "./summary.js";
import { clip } from "./text.js";

const maxSandboxBanners = 3;

// What came of this page's own calls, until it is dismissed.
let outcomes = [];

async function send(scope, call, request) {
  let outcome;
  try {
    ({ outcome } = await scope.act(call, request));
  } catch (error) {
    if (["Unreachable", "Unavailable", "DeadlineExceeded"].includes(error.code)) error.message += ". It may not have taken effect: try again, or use the command line.";
    throw error;
  }
  const key = JSON.stringify([scope.tenant, request.target]);
  outcomes = outcomes.filter((other) => other.key !== key);
  if (outcome.unacknowledged.length + outcome.notices.length + outcome.snapshots.length > 0) outcomes.push({ key, scope, call, request, outcome });
}

// The targets are fixed when the dialog opens, whatever happens behind it.
function targetsFor(scope, sandbox) {
  return [
    sandbox && [{ sandbox }, "This sandbox", sandbox],
    scope.engagement && [{ engagement: scope.engagement }, "This engagement", scope.engagement],
    [{ tenant: true }, "The whole tenant", scope.tenant],
    isPlatform() && [{ everything: true }, "Everything", "every tenant"],
  ].filter(Boolean);
}

// halt asks for a "Pause" or a "Kill".
export function halt(call, scope, sandbox) {
  if (!mayAct()) return;
  const kill = call === "Kill";
  const targets = targetsFor(scope, sandbox);
  ask({
    title: call, confirm: call, tone: kill ? "danger" : "primary",
    body: () => [
      h("p", kill ? "Cuts traffic and ends the VMs. It cannot be undone." : "Cuts traffic and freezes the VMs, until an operator resumes them."),
      h("fieldset.targets", h("legend", "What"), targets.map(([, label, name], i) =>
        h("label", h("input", { type: "radio", name: "target", value: String(i), mount: (radio) => (radio.checked = i === 0) }), label, h("span.mono.muted", name)))),
      field("Reason", h("input", { name: "reason", maxlength: 1024, autofocus: !kill, placeholder: "Optional, for the evidence" })),
      h("label.check", h("input", { type: "checkbox", name: "snapshot" }), "Take a forensic snapshot of each VM"),
      kill && field("Type kill to confirm", h("input", { name: "confirm", required: true, pattern: "kill", autofocus: true })),
    ],
    submit: (form) => send(scope, call, { target: targets[form.target][0], reason: form.reason, snapshot: Boolean(form.snapshot) }),
  });
}

export function resume(scope, paused) {
  ask({
    title: `Resume ${targetName(paused.target)}`, confirm: "Resume",
    body: () => [
      paused.reason && h("p", `It was ${paused.kill ? "killed" : "paused"} because: `, h("bdi", clip(paused.reason, 500))),
      paused.kill && h("p", "This lets new engagements be opened. Those that were killed stay so."),
      field("Why is it safe to go on?", h("input", { name: "reason", required: true, pattern: ".*\\S.*", maxlength: 1024, autofocus: true }), "The evidence keeps this, with your token's id."),
    ],
    submit: (form) => send(scope, "Resume", { target: paused.target, reason: form.reason }),
  });
}

export const mayResume = ({ kill, target }) => mayAct() && (target.everything ? isPlatform() : !kill || target.tenant);

function haltBanner(scope, one) {
  const what = one.target.engagement && scope.engagement ? "This engagement" : capital(targetName(one.target));
  const silent = store.unconfirmed.get(one.id) ?? [];
  return h(".banner.halt", { key: one.id, class: one.kill || silent.length ? "bad" : "warn", role: "status" }, icon(one.kill ? "kill" : "pause"),
    h("p", h("strong", `${what} was ${one.kill ? "killed" : "paused"}`), ` by ${one.actor || "the monitor"}, ${ago(one.time)}`, one.reason && [" · ", h("bdi", clip(one.reason, 240))],
      silent.length > 0 && h("strong.silent", `${silent.join(", ")} did not confirm it. VMs there may still be running.`)),
    one.alert > 0 && h("a.button", { href: link({ tenant: scope.tenant, engagement: one.engagement, view: "alerts", params: { id: one.alert } }) }, "See the alert"),
    mayResume(one) && h("button.resume", { type: "button", onclick: () => resume(scope, one) }, icon("resume"), "Resume…"));
}

function outcomeBanner(entry) {
  const { scope, call, request, outcome: { unacknowledged, notices, snapshots } } = entry;
  const dismiss = () => {
    outcomes = outcomes.filter((other) => other !== entry);
    redraw();
  };
  const again = () => ask({ title: call, confirm: "Send again", body: () => h("p", `To ${targetName(request.target)}.`), submit: () => send(scope, call, { ...request, snapshot: false }) });
  return h(".banner.outcome", { key: entry.key, class: unacknowledged.length ? "bad" : notices.length ? "warn" : "quiet", role: "alert" }, icon(unacknowledged.length + notices.length ? "alert" : "check"),
    h("p", h("strong", `${call} of ${targetName(request.target)}: `),
      unacknowledged.length > 0 && [h("strong", `not confirmed by ${unacknowledged.join(", ")}. `), call === "Resume" ? "VMs there may still be frozen. " : "VMs there may still be running. "],
      notices.map((notice) => `${capital(notice)}. `),
      snapshots.length > 0 && `Took ${counted(snapshots.length, "forensic snapshot")}: ${clip(snapshots.join(", "), 200)}`),
    unacknowledged.length > 0 && call !== "Resume" && h("button", { type: "button", onclick: again }, "Send again"),
    iconButton("close", "Dismiss", dismiss));
}

export function haltBanners(scope) {
  const bearing = store.halts.filter((one) => !one.engagement || one.engagement === scope.engagement);
  const killed = bearing.some((one) => one.kill && !one.target.sandbox);
  const wide = bearing.filter((one) => !one.target.sandbox && (one.kill || !killed || !one.engagement));
  const sandboxes = killed ? [] : bearing.filter((one) => one.target.sandbox && !one.kill);
  return [
    outcomes.map(outcomeBanner),
    [...wide, ...sandboxes.slice(0, maxSandboxBanners)].map((one) => haltBanner(scope, one)),
    sandboxes.length > maxSandboxBanners && h(".banner.warn", { key: "more" }, icon("pause"),
      h("p", `${counted(sandboxes.length - maxSandboxBanners, "more sandbox is", "more sandboxes are")} paused.`), h("a.button", { href: link({ ...scope, view: "map" }) }, "See the map")),
  ];
}
