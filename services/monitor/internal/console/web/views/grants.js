// The grants in force, under the queue of holds.

import { ask } from "../dialog.js";
import { h } from "../dom.js";
import { joined, left, number } from "../format.js";
import { exactly, iconButton } from "../parts.js";
import { mayAct } from "../store.js";
import { clip } from "../text.js";

export function grantList(scope) {
  const { engagement } = scope;
  let grants = [];
  scope.poll(3000, async () => {
    ({ grants } = await scope.read("ListGrants", { engagement }));
  });

  const revoke = (grant) => ask({
    title: "Revoke this grant", confirm: "Revoke", tone: "danger",
    body: () => h("p", "Requests for ", h("span.mono", exactly(clip(grant.match, 300))), " will be held again."),
    submit: () => scope.act("RevokeGrant", { engagement, id: grant.id }),
  });

  const row = (grant) => h(".item.granted", { key: grant.id },
    h("span.title", h("span.mono", { title: grant.match }, exactly(clip(grant.match, 200)))),
    h("span.meta", h("span", joined([
      grant.count > 0 ? `${number(grant.used)} of ${number(grant.count)} used` : "any number",
      grant.expireTime && `${left(grant.expireTime)} left`, !grant.hold && "in the engagement file",
    ], " · "))),
    grant.hold && mayAct() && iconButton("close", "Revoke", () => revoke(grant)));

  const draw = () => grants.length > 0 && h(".column.grants", h("h2.list-title", "Grants", h("span.note", grants.length)), h(".scroll", grants.slice(0, 500).map(row)));
  return { draw };
}
