// The code flow of OpenID Connect. The tab keeps its state and verifier while it is away, and
// the node trades the code for a key.

import { Problem } from "./api.js";

async function ask(path, json) {
  const options = json && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(json) };
  const response = await fetch(`../sign-on${path}`, { cache: "no-store", ...options });
  const answer = await response.json().catch(() => ({ detail: `The answer was ${response.status}.` }));
  if (!response.ok) throw new Problem(answer);
  return answer;
}

export const providers = async () => (await ask("")).providers;

// leaveFor sends the browser to a provider.
export async function leaveFor(provider, tenant) {
  const request = { provider, redirect_uri: location.origin + location.pathname };
  const { url, state, verifier } = await ask("/start", request);
  if (!/^https?:/.test(url)) throw new Error("The provider's address is not a web page's.");
  sessionStorage.setItem("sign-on", JSON.stringify({ request, state, verifier, tenant, hash: location.hash }));
  location.assign(url);
}

// keyOnReturn returns a key if the browser has just come back from a provider.
export async function keyOnReturn() {
  const answer = new URLSearchParams(location.search);
  if (!answer.has("state")) return undefined;
  const begun = JSON.parse(sessionStorage.getItem("sign-on"));
  sessionStorage.removeItem("sign-on");
  history.replaceState(null, "", location.pathname + (begun?.hash ?? ""));
  if (begun?.state !== answer.get("state")) throw new Error("That sign-in was not begun in this tab. Try again.");
  if (answer.has("error")) throw new Error(`The provider said: ${answer.get("error_description") ?? answer.get("error")}`);
  const code = { ...begun.request, code: answer.get("code"), verifier: begun.verifier, iss: answer.get("iss") ?? undefined };
  const { secret } = await ask("/key", { code, tenant: begun.tenant });
  return secret;
}

export const signOff = (key) => fetch("../sign-on/key", { method: "DELETE", headers: { Authorization: `Bearer ${key}` }, keepalive: true });
