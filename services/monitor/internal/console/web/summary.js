// An event in one line.

import { counted, joined, number, size, word } from "./format.js";
import { clip } from "./text.js";

export const commandLine = (argv) => argv.map((arg) => (/^[^\s"']+$/.test(arg) ? arg : `'${arg.replaceAll("'", "'\\''")}'`)).join(" ");

export function targetName({ sandbox, engagement, tenant } = {}) {
  if (sandbox) return `sandbox ${sandbox}`;
  if (engagement) return `engagement ${engagement}`;
  return tenant ? "the tenant" : "every tenant";
}

const labelled = (label, value) => value && `${label} ${value}`;
const nonzero = (n) => Number(n) > 0;

// By the field of an event's detail: what it is about, and what came of it.
const details = {
  flow: (f, e) => [joined([f.protocol, e.destination, labelled("ports", clip(f.ports, 60))]),
    joined([f.names.join(", "), f.outcome, nonzero(f.bytesSent) && `${size(f.bytesSent)} sent`, nonzero(f.bytesReceived) && `${size(f.bytesReceived)} received`], " · ")],
  dns: (d, e) => [joined([d.type, e.destination]), joined([d.rcode, d.answers.join(", "), labelled("at", d.server)])],
  command: (c) => [commandLine(c.argv) || c.id, { exited: `exit ${c.exitCode}`, unspecified: "", running: "" }[word(c.state)] ?? word(c.state)],
  process: (p) => [commandLine(p.argv) || p.executable, nonzero(p.pid) && `pid ${p.pid}`],
  file: (f) => [joined([f.path, f.name, labelled("to", f.destination)]), f.sha256 && size(f.size)],
  port: (p) => [`port ${p.port}`, p.id],
  vm: (v, e) => [e.replica || e.sandbox, joined([labelled("from", v.lineage.at(-1) || v.snapshot || v.template), labelled("on", v.node)])],
  snapshot: (s) => [s.name || s.id, labelled("on", s.node)],
  exchange: (x, e) => [joined([x.method || x.version, x.url || e.destination]),
    joined([x.status, nonzero(x.durationMicros) && `${number(Math.ceil(x.durationMicros / 1000))} ms`, labelled("with", x.credentials.join(", ")), x.failure], " · ")],
  tls: (t, e) => [t.serverName || e.destination, joined([t.version, t.problem], " · ")],
  hold: (d, e) => [joined([d.method, d.url]) || d.match || d.grant, joined([labelled("by", e.actor), d.match && `grants ${d.match}`], " · ")],
  callback: (c, e) => [joined([c.protocol, c.summary]) || c.name || e.destination, labelled("from", c.source)],
  board: (b) => [b.topic && `#${b.topic}`, labelled("by", b.role)],
  replicaSet: (s, e) => [s.name || s.snapshot || e.branch, Object.keys(s.members).join(", ")],
  trajectory: (t) => [t.model || t.source, joined([nonzero(t.inputTokens) && `${number(t.inputTokens)} tokens in, ${number(t.outputTokens)} out`, t.incomplete], " · ")],
  review: (r) => [r.verdict, r.model],
  webhook: (w) => [w.name, nonzero(w.attempts) && counted(w.attempts, "attempt")],
  redaction: (r) => [counted(r.bodies, "body", "bodies"), size(r.bytes)],
  alert: (a) => [a.detector, ""],
  halt: (o, e) => [o.halt && targetName(o.halt.target), joined([labelled("by", e.actor), /enforce|lift/.test(e.kind) && labelled("by", e.producer), labelled("not confirmed by", o.unacknowledged.join(", "))], " · ")],
};

export function summary(e) {
  const name = Object.keys(details).find((field) => e[field]);
  const [subject, outcome] = name ? details[name](e[name], e) : [e.destination || e.replica || labelled("version", e.policyVersion), ""];
  const routine = e.verdict === "allow" && (subject || outcome);
  return {
    subject: clip(subject || "", 300),
    outcome: clip(joined([e.count > 1 && counted(e.count, "time"), outcome, !routine && e.reason], " · "), 300),
  };
}

export const actionOf = (alert) => alert.action.replace("-", " ");
