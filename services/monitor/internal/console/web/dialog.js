// One modal dialog at a time.

import { h, redraw } from "./dom.js";
import { problem } from "./parts.js";

let open = null;

export const dialogIsOpen = () => open !== null;

export function closeDialog() {
  document.querySelector("dialog")?.close(); // Which gives the focus back.
  open = null;
  redraw();
}

// ask shows body(). If there is a submit, that gets the form's values, and may fail with a message.
export function ask({ title, body, confirm, tone = "primary", submit }) {
  open = { key: crypto.randomUUID(), title, body, confirm, tone, submit, busy: false, error: "" };
  redraw();
}

async function onsubmit(event) {
  event.preventDefault();
  const asked = open;
  if (asked.busy) return;
  Object.assign(asked, { busy: true, error: "" });
  redraw();
  try {
    await asked.submit(Object.fromEntries(new FormData(event.target)));
    if (open === asked) closeDialog();
  } catch (error) {
    Object.assign(asked, { busy: false, error: error.message });
    // A failure must be seen, even if the dialog was dismissed while it waited.
    if (open !== asked) ask({ title: `${asked.title} failed`, body: () => problem(error.message) });
    redraw();
  }
}

export function dialog() {
  const shown = open;
  const onclose = () => open === shown && closeDialog();
  return shown && h("dialog", { key: shown.key, "aria-labelledby": "dialog-title", mount: (node) => node.showModal(), onclose },
    h("form", { onsubmit, autocomplete: "off" },
      h("h2", { id: "dialog-title" }, shown.title),
      shown.body(),
      problem(shown.error),
      h("footer",
        h("button", { type: "button", onclick: closeDialog }, shown.submit && !shown.busy ? "Cancel" : "Close"),
        shown.submit && h("button", { type: "submit", class: shown.tone, "aria-disabled": shown.busy }, shown.busy ? "Waiting…" : shown.confirm))));
}
