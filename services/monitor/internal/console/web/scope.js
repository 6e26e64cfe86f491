// A Scope owns the reads and polls of one part of the page, and ends them with it.

import * as api from "./api.js";
import { redraw } from "./dom.js";

const staleAfter = 8000;
const hiddenInterval = 10_000;
const polls = new Set();

export class Scope {
  #controller = new AbortController();
  #polls = new Set();

  constructor(tenant = "", engagement = "") {
    this.tenant = tenant;
    this.engagement = engagement;
  }

  get ended() {
    return this.#controller.signal.aborted;
  }

  end() {
    this.#controller.abort();
    for (const poll of this.#polls) {
      polls.delete(poll);
      poll.wake();
    }
  }

  onEnd(clearUp) {
    this.#controller.signal.addEventListener("abort", clearUp);
  }

  async read(call, request = {}) {
    const reply = await api.read(call, request, this.tenant, this.#controller.signal);
    this.#controller.signal.throwIfAborted();
    return reply;
  }

  // list reads up to about `most` items, and sets `more` on the result if that is not all of them.
  async list(call, field, request = {}, most = 5000) {
    const items = [];
    let pageToken = "";
    do {
      const reply = await this.read(call, { ...request, pageSize: 1000, pageToken });
      items.push(...reply[field]);
      pageToken = reply.nextPageToken;
    } while (pageToken && items.length < most);
    return Object.assign(items, { more: Boolean(pageToken) });
  }

  async act(call, request) {
    try {
      return await api.act(call, request, this.tenant);
    } finally {
      refreshAll();
    }
  }

  // poll runs step now, and again after each interval. It returns a way to run it sooner.
  poll(interval, step) {
    const poll = { goodAt: Date.now(), startedAt: null, error: null, hurried: false, wake: () => {} };
    polls.add(poll);
    this.#polls.add(poll);
    (async () => {
      while (!this.ended) {
        Object.assign(poll, { startedAt: Date.now(), hurried: false });
        try {
          await step();
          Object.assign(poll, { goodAt: Date.now(), error: null });
        } catch (error) {
          poll.error = error;
        }
        poll.startedAt = null;
        redraw();
        if (poll.hurried || this.ended) continue;
        await new Promise((resolve) => {
          poll.wake = resolve;
          setTimeout(resolve, document.hidden ? Math.max(interval, hiddenInterval) : interval);
        });
      }
    })();
    return () => hurry(poll);
  }
}

function hurry(poll) {
  poll.hurried = true;
  poll.wake();
}

export const refreshAll = () => polls.forEach(hurry);

// health is "live", or else "stale" or "lost" with the cause and the time of the oldest data on show.
export function health() {
  const behind = [...polls].filter((poll) => poll.error || (poll.startedAt && Date.now() - poll.startedAt > staleAfter));
  if (behind.length === 0) return { state: "live" };
  const lost = behind.find((poll) => poll.error?.code === "Unreachable");
  return {
    state: lost ? "lost" : "stale",
    cause: (lost ?? behind.find((poll) => poll.error))?.error.message ?? "answers are slow to come",
    since: Math.min(...behind.map((poll) => poll.goodAt)),
  };
}
