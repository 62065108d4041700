// A real OpenID provider signs a person in, in Chromium and by `kiln login`. The node has the
// provider "corp" at ISSUER, whose group "devs" has the tenant acme.

import assert from "node:assert/strict";
import { execFile, spawn } from "node:child_process";
import { once } from "node:events";
import { after, test } from "node:test";
import { promisify } from "node:util";
import Provider from "oidc-provider";
import puppeteer from "puppeteer-core";

const { KILN_URL, KILN_API_KEY: _, CHROMIUM, ISSUER, CLIENT_SECRET, SCREENSHOTS, ...others } = process.env;
const withNoKey = { ...others, KILN_URL };
const run = async (env, ...args) => (await promisify(execFile)("kiln", args, { env })).stdout;
const audited = async (name) => (await run(process.env, "audit", "--principal", name, "--json")).trim().split("\n").map(JSON.parse);

const provider = new Provider(ISSUER, {
  clients: [
    { client_id: "console", client_secret: CLIENT_SECRET, redirect_uris: [`${KILN_URL}/console/`] },
    { client_id: "cli", token_endpoint_auth_method: "none", response_types: [], grant_types: ["urn:ietf:params:oauth:grant-type:device_code"] },
  ],
  pkce: { required: () => true },
  features: { deviceFlow: { enabled: true } },
  claims: { email: ["email"], groups: ["groups"] },
  conformIdTokenClaims: false,
  findAccount: (_, sub) => ({ accountId: sub, claims: () => ({ sub, email: `${sub}@example.com`, groups: sub === "visitor" ? [] : ["devs"] }) }),
});
const server = provider.listen(new URL(ISSUER).port, "127.0.0.1");
const browser = await puppeteer.launch({
  executablePath: CHROMIUM,
  args: ["--no-sandbox", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
  timeout: 180_000,
});
after(async () => {
  await browser.close();
  server.close();
  server.closeAllConnections();
});

// visit opens a page in a browser that nobody has used.
async function visit(url) {
  const page = await (await browser.createBrowserContext()).newPage();
  page.setDefaultTimeout(60_000);
  await page.goto(url);
  const press = (label) => page.locator(`::-p-xpath(//button[.="${label}"])`).click();
  const see = (text) => page.locator(`::-p-text(${text})`).wait();
  const signInAs = async (login) => {
    await page.locator("[name=login]").fill(login);
    await page.locator("[name=password]").fill("any");
    await press("Sign-in");
    await press("Continue");
  };
  return { page, press, see, signInAs };
}

test("the console signs a person in and out", async () => {
  const { page, press, see, signInAs } = await visit(`${KILN_URL}/console/#templates`);
  await see("Sign in with corp");
  if (SCREENSHOTS) await page.screenshot({ path: `${SCREENSHOTS}/sign-on.png` });
  await press("Sign in with corp");
  await signInAs("browsing");
  await see("browsing@example.com");
  assert.equal(page.url(), `${KILN_URL}/console/#templates`);
  const headers = { Authorization: `Bearer ${await page.evaluate(() => sessionStorage.getItem("key"))}` };
  const asked = () => fetch(`${KILN_URL}/v1/node`, { headers });
  const { tenant, scope } = await (await asked()).json();
  assert.deepEqual([tenant, scope], ["acme", "tenant"]);

  await Promise.all([page.waitForResponse((response) => response.request().method() === "DELETE"), press("Sign out")]);
  assert.equal((await asked()).status, 401);
  const trail = await audited("browsing@example.com");
  assert.deepEqual(trail.map((entry) => entry.operation), ["sign-on", "sign-off"]);
  assert.deepEqual(trail[0].principal, { issuer: ISSUER, subject: "browsing", name: "browsing@example.com" });
});

test("it turns away a person with no role, and an answer that it did not ask for", async () => {
  const { page, press, see, signInAs } = await visit(KILN_URL);
  await press("Sign in with corp");
  await signInAs("visitor");
  await see("has no role");
  await page.goto(`${KILN_URL}/console/?code=planted&state=planted`);
  await see("not begun in this tab");
  assert.equal((await audited("visitor"))[0].status, 403);
});

test("kiln login signs a person in by a code", async () => {
  const login = spawn("kiln", ["login"], { env: withNoKey });
  const [line] = await once(login.stderr, "data");
  const { press, see, signInAs } = await visit(/Open (\S+)/.exec(line)[1]);
  await see(/code (\S+)/.exec(line)[1]);
  await press("Continue");
  await signInAs("typing");
  assert.match(String((await once(login.stdout, "data"))[0]), /typing@example.com, with the scope tenant in the tenant acme/);

  await run(others, "key", "create", "for-a-service");
  assert.match(await run(others, "key", "ls"), /sign-on at corp.*typing@example.com/);
  await assert.rejects(run(others, "tenant", "create", "mine"), /scope operator/);
  await run(others, "logout");
  await assert.rejects(run(withNoKey, "ls"), /kiln login/);
  assert.deepEqual((await audited("typing")).map((entry) => entry.operation), ["sign-on", "create-key", "create-tenant", "sign-off"]);
});
