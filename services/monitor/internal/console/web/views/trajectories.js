// What an agent was told, thought and called, beside what its sandbox was seen to do.

import { h, memoEach, redraw } from "../dom.js";
import { feeds } from "../feed.js";
import { clock, counted, joined, number } from "../format.js";
import { inspector } from "../inspector.js";
import { choice, empty, loading, prose, witnessTag } from "../parts.js";
import { amend } from "../route.js";
import { eventRow, followButton, olderButton } from "../rows.js";
import { sandboxOptions } from "../store.js";
import { bytesOf, clip, utf8 } from "../text.js";

const actions = ["command.start", "process", "http", "hold", "alert", "halt.pause", "halt.resume", "halt.kill"];
const names = new Map([["system", "System"], ["prompt", "Prompt"], ["reasoning", "Reasoning"], ["text", "Reply"], ["tool_call", "Tool call"], ["tool_result", "Result"]]);
const batchSize = 20;
const maxSteps = 200;
// Turns before those with so many steps in all are folded, or an agent could freeze the page by talking.
const maxPageSteps = 1000;
const shortText = 1200;

function stepsOf(e) {
  const body = e.bodies.find(({ name }) => name === "steps");
  if (body?.removed) return { note: "Its steps have been redacted, or have expired.", steps: [] };
  try {
    const { steps = [] } = body ? JSON.parse(utf8(bytesOf(body.data))) : {};
    return { note: steps.length > maxSteps && `Only the last ${maxSteps} of its ${number(steps.length)} steps are shown.`, steps: steps.slice(-maxSteps) };
  } catch {
    return { note: "Its steps cannot be read.", steps: [] };
  }
}

export function trajectories(scope) {
  const feedFor = feeds(scope, 200);
  const inspect = inspector(scope);
  let feed = null;
  let drawn = null;
  // By event, for those in the feed.
  const turns = new WeakMap();

  const readSteps = scope.poll(1000, async () => {
    const wanted = (feed?.events ?? []).filter((e) => e.trajectory && !turns.has(e)).slice(0, batchSize);
    if (wanted.length === 0) return;
    const whole = await scope.list("QueryEvents", "events", { engagement: scope.engagement, ids: wanted.map((e) => e.id) });
    for (const e of wanted) turns.set(e, stepsOf(whole.find(({ id }) => id === e.id) ?? e));
    readSteps();
  });

  const step = memoEach((one) => {
    const text = one.text ?? "";
    const unfold = () => {
      one.whole = true;
      step.forget(one);
      redraw();
    };
    return h(".step", { "data-kind": names.has(one.kind) && one.kind },
      h("span.role", names.get(one.kind) ?? clip(one.kind ?? "", 16)),
      h(".said", one.tool && h("strong.mono", clip(one.tool, 100)), h("pre", prose(one.whole ? text : clip(text, shortText))),
        text.length > shortText && !one.whole && h("button.link", { type: "button", onclick: unfold }, `Show all ${number(text.length)} characters`),
        one.replayed && h("p.caution", "The request gives this as the model's, but the model was not seen to say it here."),
        one.truncated && h("small.muted", "It was longer than is kept.")));
  });

  function steps(read, folded) {
    const unfold = () => {
      read.unfolded = true;
      redraw();
    };
    if (!folded || read.unfolded) return read.steps.map(step);
    return h("p.none", h("button.link", { type: "button", onclick: unfold }, `Show its ${counted(read.steps.length, "step")}`));
  }

  function turn(e, folded) {
    const { model, source, inputTokens, outputTokens, estimated, incomplete, rewritten } = e.trajectory;
    const read = turns.get(e);
    return h("article.turn", { key: e.id },
      h("header", h("time.mono", clock(e.time)), h("strong", h("bdi", clip(model, 80) || "Agent")), h("span.mono", e.sandbox),
        witnessTag(e),
        h("span.end", joined([{ model: "model channel", otlp: "OTLP", api: "API" }[source], inputTokens > 0 && `${estimated ? "about " : ""}${number(inputTokens)} tokens in, ${number(outputTokens)} out`], " · "))),
      read ? steps(read, folded) : h("p.none", "Loading…"),
      [incomplete && `Incomplete: ${incomplete}`, rewritten && "The request has changed steps that were recorded before.", read?.note].filter(Boolean).map((note) => h("p.caution", note)));
  }

  function draw({ sandbox = "", alone = "", event }) {
    feed = feedFor({ sandbox, kinds: alone ? ["trajectory"] : ["trajectory", ...actions] });
    if (feed.events !== drawn) readSteps();
    drawn = feed.events;
    const choose = (id) => amend({ event: id });
    let room = maxPageSteps;
    const entry = (e) => (e.trajectory ? turn(e, (room -= turns.get(e)?.steps.length ?? 0) < 0) : eventRow(e, event, choose));
    // The column is reversed, so that it starts at its end and stays there as it grows.
    const onscroll = ({ target }) => (target.scrollTop < -8 ? feed.follow(false) : feed.behind || feed.follow(true));
    return h(".split",
      h(".column",
        h(".toolbar", choice("Sandbox", sandbox, sandboxOptions(sandbox), (value) => amend({ sandbox: value })),
          choice("What", alone, [["", "With commands and requests"], ["1", "The trajectory alone"]], (value) => amend({ alone: value })),
          h("span.muted.end", "Reasoning is the agent's own word. Requests are seen from outside."), followButton(feed)),
        h(".scroll.follows.from-end", { onscroll, tabindex: 0 },
          !feed.loaded ? loading() : feed.events.length === 0
            ? empty("trajectory", "No trajectory yet", "Prompts, reasoning and tool calls appear here, from the model channel, OTLP spans or the API.")
            : h(".conversation.events", olderButton(feed), feed.events.map(entry).reverse()))),
      inspect(event, () => choose("")));
  }
  return { draw, keys: { Escape: () => amend({ event: "" }) } };
}
