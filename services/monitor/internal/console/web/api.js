// Calls to the monitor, which relays them to the API.

const proofKey = "proof";
const readTimeout = 30_000;

export const session = { onEnd: () => {} };

class Failure extends Error {
  constructor(code, message) {
    super(message);
    this.code = code;
  }
}

async function send(method, path, body, { tenant = "", signal } = {}) {
  const proof = localStorage.getItem(proofKey);
  const headers = { "Content-Type": "application/json", "Firebreak-Proof": proof ?? "", "Firebreak-Tenant": tenant };
  let response, text;
  try {
    response = await fetch(path, { method, headers, signal, body: JSON.stringify(body) });
    text = await response.text();
  } catch {
    throw new Failure("Unreachable", "the monitor does not answer");
  }
  if (response.headers.get("Content-Type") !== "application/json") throw new Failure("Unreachable", `the monitor's address answered ${response.status}`);
  const reply = JSON.parse(text);
  if (response.ok) return reply;
  // The refusal may be of a session that a new sign-in has since replaced.
  if (response.status === 401 && path !== "/session" && proof === localStorage.getItem(proofKey)) session.onEnd(reply.error);
  throw new Failure(reply.code, reply.error);
}

export const act = (call, request, tenant) => send("POST", `/api/${call}`, request, { tenant });

let turn = 0;

// Without HTTP/2 all of a browser's tabs share six connections. Reads keep to four, so that a pause
// never waits behind them; and the log's, which wait for a host that is down, keep to two of those.
export function read(call, request, tenant, signal) {
  const lane = `${call === "QueryEvents" || call === "ListDestinations" ? "log" : "state"} ${turn++ % 2}`;
  return navigator.locks.request(lane, { signal }, () =>
    send("POST", `/api/${call}`, request, { tenant, signal: AbortSignal.any([signal, AbortSignal.timeout(readTimeout)]) }));
}

export const mayHaveSession = () => localStorage.getItem(proofKey) !== null;

export async function signIn(credential) {
  localStorage.setItem(proofKey, (await send("POST", "/session", credential)).proof);
}

export async function signOut() {
  try {
    await send("DELETE", "/session", {});
  } finally {
    localStorage.removeItem(proofKey); // The cookie alone is no session.
  }
}
