import { h, redraw } from "./dom.js";
import { capital } from "./format.js";
import { field, problem } from "./parts.js";

export const brand = () => h(".brand", h("img", { src: "/icon.svg", alt: "", width: 22, height: 22 }), "Firebreak");

// signInPage gives enter each token that is offered, and shows why it failed.
export function signInPage(message, enter) {
  let busy = false;
  async function onsubmit(event) {
    event.preventDefault();
    if (busy) return;
    busy = true;
    redraw();
    try {
      await enter({ token: event.target.token.value });
    } catch (error) {
      message = error.message;
    }
    busy = false;
    redraw();
  }
  document.title = "Sign in · Firebreak";
  return () => h("main.signin", { key: "signin" }, h("form", { onsubmit },
    brand(),
    h("h1", "Sign in to the console"),
    field("API token", h("input.mono", { name: "token", type: "password", required: true, placeholder: "fb_…", autocomplete: "off", mount: (input) => input.focus() })),
    problem(capital(message)),
    h("button.primary", { type: "submit", "aria-disabled": busy }, "Sign in"),
    h("p.muted", "Or run ", h("code", "firebreak console"), " for a link that signs you in.")));
}
