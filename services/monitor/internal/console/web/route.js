// A place is #/TENANT/ENGAGEMENT/VIEW?PARAMETERS, so that each can be linked to.

const name = /^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$/;

export function here() {
  const [, path, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  const [tenant = "", engagement = "", view = ""] = path.split("/").map((part) => (name.test(part) ? part : ""));
  return { tenant, engagement, view, params: Object.fromEntries(new URLSearchParams(query)) };
}

export function link({ tenant, engagement, view, params = {} }) {
  const query = String(new URLSearchParams(Object.entries(params).filter(([, value]) => value)));
  return `#/${[tenant, engagement, view].filter(Boolean).join("/")}${query && `?${query}`}`;
}

// to links to a view of the present engagement.
export const to = (view, params) => link({ ...here(), view, params });

// amend changes parameters, with no new entry in the history.
export function amend(params) {
  const place = here();
  history.replaceState(null, "", link({ ...place, params: { ...place.params, ...params } }));
  dispatchEvent(new Event("hashchange"));
}
