// What targets have sent to the listener. It reads the log, so it works after the engagement has closed.

import { h } from "../dom.js";
import { empty, searchField } from "../parts.js";
import { amend } from "../route.js";
import { eventBrowser } from "./timeline.js";

export function callbacks(scope) {
  const browser = eventBrowser(scope);
  const draw = ({ q = "", event }) => browser.draw({ kinds: ["callback"], search: q }, event,
    searchField("Search callbacks", q, (text) => amend({ q: text })),
    q ? empty("search", "No callback matches", "Search finds whole words, and does not look in bodies.")
      : empty("callback", "No callbacks yet", ["What a target sends to a name from ", h("code", "firebreak callbacks mint"), " appears here, with the reply."]));
  return { draw, keys: browser.keys };
}
