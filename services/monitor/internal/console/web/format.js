// Times, sizes and the API's enumerations, for people. Times are in UTC, as the evidence's are.

const iso = (time) => new Date(time).toISOString();

export const clock = (time) => iso(time).slice(11, 19);
export const fineClock = (time) => iso(time).slice(11, 23);
export const stamp = (time) => `${iso(time).slice(0, 10)} ${clock(time)} UTC`;

export function span(milliseconds) {
  const s = Math.max(0, Math.round(milliseconds / 1000));
  if (s < 60) return `${s}s`;
  if (s < 600) return `${Math.floor(s / 60)}m ${s % 60}s`;
  if (s < 3600) return `${Math.floor(s / 60)}m`;
  if (s < 86400) return `${Math.floor(s / 3600)}h ${Math.floor((s % 3600) / 60)}m`;
  return `${Math.floor(s / 86400)}d ${Math.floor((s % 86400) / 3600)}h`;
}

export const ago = (time) => `${span(Date.now() - new Date(time))} ago`;
export const left = (time) => span(new Date(time) - Date.now());

const grouped = new Intl.NumberFormat("en");
export const number = (n) => grouped.format(Number(n));
export const counted = (n, noun, plural = `${noun}s`) => `${number(n)} ${Number(n) === 1 ? noun : plural}`;

export function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log2(Number(bytes) || 1) / 10));
  return power ? `${(bytes / 1024 ** power).toFixed(1)} ${"KMG"[power - 1]}iB` : counted(bytes, "byte");
}

// word turns HOLD_STATE_TIMED_OUT into "timed out".
export const word = (value) => String(value).replace(/^(\w+_STATE|ROLE|ISOLATION|WITNESS)_/, "").replaceAll("_", " ").toLowerCase();

export const joined = (parts, between = " ") => parts.filter(Boolean).join(between);
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
