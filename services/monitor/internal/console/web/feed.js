// A Feed is a bounded window on an engagement's log, with the newest event first.

import { redraw } from "./dom.js";
import { Scope } from "./scope.js";

const pageSize = 100;
// A search may return empty pages for a long way. It gives up after this many, and can be asked to go on.
const maxPages = 20;

export class Feed {
  events = [];
  loaded = false;
  // While it does not follow, its events stay as they are, and `behind` says that there are newer ones.
  following = true;
  behind = false;
  error = "";
  busy = false;

  #scope;
  #filter;
  #most;
  #lastId = 0;
  // The request for the events before the window, if there may be any.
  #older = null;
  // The window has moved back from the end of the log.
  #detached = false;
  #hurry;

  constructor({ tenant, engagement }, filter, most = 500) {
    this.#scope = new Scope(tenant, engagement);
    this.#filter = { engagement, omitData: true, pageSize, ...filter };
    this.#most = most;
    this.#hurry = this.#scope.poll(1000, () => this.#readNewer());
  }

  end() {
    this.#scope.end();
  }

  get hasOlder() {
    return this.#older !== null;
  }

  follow(following) {
    if (following === this.following) return;
    this.following = following;
    if (following) this.#hurry();
    redraw();
  }

  // Returns at least `wanted` events if it can, and the request for the rest.
  async #collect(request, wanted) {
    const events = [];
    let lastId;
    for (let pages = 0; request && events.length < wanted && pages < maxPages; pages++) {
      const reply = await this.#scope.read("QueryEvents", { ...this.#filter, ...request });
      events.push(...reply.events);
      lastId ??= Number(reply.lastId);
      request = reply.nextPageToken ? { ...request, pageToken: reply.nextPageToken } : null;
    }
    return { events, lastId: Math.max(lastId, Number(events[0]?.id ?? 0)), rest: request };
  }

  async #readNewer() {
    if (this.loaded && !this.following) {
      // Not `||=`, which would undo what readOlder has set meanwhile.
      if (!this.behind && (await this.#collect({ afterId: this.#lastId, pageSize: 1 }, 1)).events.length > 0) this.behind = true;
      return;
    }
    const afterId = this.#detached ? 0 : this.#lastId;
    const { events, lastId, rest } = await this.#collect({ afterId }, Math.min(afterId ? this.#most : pageSize, this.#most));
    if (this.loaded && !this.following) return;
    if (rest || !afterId) {
      // There could be a hole between these and those that it has, so they replace them.
      this.events = events;
      this.#older = rest && (afterId ? { beforeId: events.at(-1)?.id ?? lastId + 1 } : rest);
    } else if (events.length > 0) {
      this.events = [...events, ...this.events];
    }
    if (this.events.length > this.#most) {
      this.events = this.events.slice(0, this.#most);
      this.#older = { beforeId: this.events.at(-1).id };
    }
    this.#lastId = lastId;
    this.#detached = this.behind = false;
    this.loaded = true;
  }

  async readOlder() {
    if (this.busy || !this.#older) return;
    Object.assign(this, { busy: true, following: false, error: "" });
    redraw();
    try {
      const asked = this.#older;
      const { events, rest } = await this.#collect(asked, 1);
      if (asked !== this.#older) return; // It has moved on meanwhile.
      const all = [...this.events, ...events];
      if (all.length > this.#most) this.#detached = this.behind = true;
      this.events = all.slice(-this.#most);
      this.#older = rest;
    } catch (error) {
      this.error = error.message;
    } finally {
      this.busy = false;
      redraw();
    }
  }
}

// feeds returns a function that keeps one Feed, and replaces it whenever the filter changes.
export function feeds(scope, most) {
  let current = null;
  scope.onEnd(() => current?.feed.end());
  return (filter) => {
    const key = JSON.stringify(filter);
    if (current?.key !== key) {
      current?.feed.end();
      current = { key, feed: new Feed(scope, filter, most) };
    }
    return current.feed;
  };
}
