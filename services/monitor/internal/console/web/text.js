// How text from guests and targets is spelt, so that what is shown is what is there.

// Controls, what reorders or hides in text, and halves of pairs.
const unsafe = /([\p{Cc}\p{Cf}\p{Zl}\p{Zp}\p{Cs}\p{DI}]+)/u;
const unsafeInProse = /((?:(?![\n\t])[\p{Cc}\p{Cf}\p{Zl}\p{Zp}\p{Cs}\p{DI}])+)/u;
const inexact = /((?:[^\x20-\x5b\x5d-\x7e]| $)+)/;

const named = { "\n": "\\n", "\r": "\\r", "\t": "\\t", "\\": "\\\\" };
const hex = (code, digits) => code.toString(16).padStart(digits, "0");
const spellByte = (c) => named[c] ?? `\\x${hex(c.codePointAt(0), 2)}`;

function spell(c) {
  const code = c.codePointAt(0);
  if (code < 0x80) return spellByte(c);
  return code < 0x10000 ? `\\u${hex(code, 4)}` : `\\U${hex(code, 8)}`;
}

// Each of these returns pieces. Those at odd places are escapes, and the rest stand for themselves.
const pieces = (text, pattern, escape) => text.split(pattern).map((piece, i) => (i % 2 ? Array.from(piece, escape).join("") : piece));

export const spellLine = (text) => pieces(text, unsafe, spell);
export const spellProse = (text) => pieces(text.replaceAll("\r\n", "\n"), unsafeInProse, spell);
// These two leave only printable ASCII, so that no two texts look the same.
export const spellExactly = (text) => pieces(text, inexact, spell);
export const spellBytes = (bytes) => pieces(bytes, inexact, spellByte);

export const plain = (text) => spellLine(text).join("");

// Bytes are strings with one character for each.
export const bytesOf = (base64) => atob(base64 ?? "");

// Returns null unless the bytes are UTF-8, or the start of it.
export function utf8(bytes) {
  try {
    return new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(Uint8Array.from(bytes, (c) => c.charCodeAt(0)), { stream: true });
  } catch {
    return null;
  }
}

export const clip = (text, most) => (text.length > most ? `${text.slice(0, most).toWellFormed()}…` : text);
