// The keyboard.

import { ask, dialogIsOpen } from "./dialog.js";
import { h } from "./dom.js";

const help = [
  ["Anywhere", [["1 – 8", "Go to a view"], ["0", "All engagements"], ["/", "Search"], ["j  k", "Next, previous"], ["Esc", "Close, or leave a field"], ["Shift P", "Pause"], ["Shift K", "Kill"]]],
  ["The hold that is shown", [["a", "Approve it, once"], ["g", "Grant more"], ["d", "Deny it"], ["n", "Write a note"]]],
];

export const showKeys = () => ask({
  title: "Keys",
  body: () => help.map(([title, keys]) => h("section.part", h("h3", title), h("dl.facts", keys.map(([key, does]) => [h("dt", h("kbd", key)), h("dd", does)])))),
});

// listen takes a function that returns what each key does at the moment.
export function listen(bindings) {
  addEventListener("keydown", (event) => {
    if (dialogIsOpen() || event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
    if (event.target.matches("input:not([type=checkbox]), textarea, select")) {
      if (event.key === "Escape") event.target.blur();
      return;
    }
    // By the Shift key and not by case, which Caps Lock turns round.
    const key = /^[a-z]$/i.test(event.key) ? (event.shiftKey ? event.key.toUpperCase() : event.key.toLowerCase()) : event.key;
    const run = bindings()[key];
    if (!run) return;
    event.preventDefault();
    // A key that is held down may move, and no more.
    if (!event.repeat || key === "j" || key === "k") run();
  });
}
