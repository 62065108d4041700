// The console in headless Chromium, against a node with the template busybox. The steps build
// on each other. With SCREENSHOTS set to a folder, they leave pictures there.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { createHash } from "node:crypto";
import { once } from "node:events";
import { copyFileSync, mkdirSync, writeFileSync } from "node:fs";
import { after, test } from "node:test";
import puppeteer from "puppeteer-core";

const { KILN_URL, KILN_API_KEY, CHROMIUM, BUSYBOX, SCREENSHOTS } = process.env;
const markup = "<img src=x onerror=alert(1)><script>alert(2)</script>";
const kiln = (...args) => execFileSync("kiln", args, { encoding: "utf8" }).trim();
const stateOf = (id) => JSON.parse(kiln("inspect", id)).state;

const browser = await puppeteer.launch({
  executablePath: CHROMIUM,
  args: ["--no-sandbox", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE *.localhost"],
  defaultViewport: { width: 1280, height: 860 },
  timeout: 180_000,
});
after(() => browser.close());
const page = await browser.newPage();
page.setDefaultTimeout(180_000);

const faults = [];
page.on("pageerror", (error) => faults.push(error.message));
page.on("console", (message) => /Content.Security|Trusted/.test(message.text()) && faults.push(message.text()));
page.on("request", (request) => request.url().startsWith(KILN_URL) || faults.push(request.url()));
page.on("dialog", (dialog) => {
  if (dialog.type() !== "confirm") faults.push(`a script ran: ${dialog.message()}`);
  dialog.accept();
});

const has = (selector, text) => document.querySelector(selector)?.textContent.includes(text);
async function see(text, selector = "body") {
  await page.waitForFunction(has, { polling: 100 }, selector, text).catch(async () => {
    assert.fail(`no ${text} in: ${await page.$eval("body", (body) => body.innerText)}`);
  });
  assert.equal(await page.$("main img, main script"), null);
  assert.deepEqual(faults, []);
}
const visit = (fragment) => page.goto(`${KILN_URL}/console/#${fragment}`);
const press = (label) => page.locator(`::-p-xpath(//button[.="${label}"])`).click();
const shoot = (name) => SCREENSHOTS && page.screenshot({ path: `${SCREENSHOTS}/${name}.png` });
async function signIn(key) {
  await page.locator("#key").fill(key);
  await press("Sign in");
}

const first = kiln("create", "busybox", "--label", "task=fix-tests");
let fork;

test("it shows nothing without a key", async () => {
  await page.goto(KILN_URL);
  await signIn("e2b_wrong");
  await see("key", "[role=alert]");
  assert.equal(await page.$("main"), null);
  await shoot("sign-in");
});

test("capacity and start latency", async () => {
  for (const flags of [[], [], [], [], ["--boot"]]) kiln("rm", kiln("create", "busybox", ...flags));
  await signIn(KILN_API_KEY);
  await see("1 of 1 nodes are ready");
  await see("5 from snapshot");
  assert.equal((await page.$$("svg circle")).length, 6);
  await shoot("overview");
});

test("a checkpoint and a fork join the tree", async () => {
  kiln("checkpoint", first, "deps-installed");
  await visit(`sandboxes/${first}`);
  await see("checkpoint deps-installed", ".tree");
  await press("Fork");
  fork = await (await page.waitForSelector(".tree ul a")).evaluate((link) => link.textContent);
  assert.equal(JSON.parse(kiln("inspect", fork)).parent, first);
  kiln("checkpoint", fork, "patch-applied");
  kiln("pause", kiln("fork", fork));
  await see("paused", ".tree ul ul");
});

test("a terminal runs a shell, with its keys and a full-screen editor", async () => {
  await press("Terminal");
  await see("#", ".terminal");
  await page.keyboard.type("uname -sr; ls -l --color=always /\n");
  await see("proc", ".terminal");
  await shoot("sandbox");

  await page.keyboard.type("echo $((6 * 7))é; sleep 999\n");
  await see("42é", ".terminal");
  await page.keyboard.down("Control");
  await page.keyboard.press("c");
  await page.keyboard.up("Control");
  await page.keyboard.type("vi /tmp/note\n");
  // The shell asks where the cursor is. A late answer goes to vi, which then shows a complaint
  // in place of the file's name.
  await see("~   ", ".terminal");
  await page.keyboard.type("ixz");
  await page.keyboard.press("ArrowLeft");
  await page.keyboard.type("y");
  await see("xyz", ".terminal");
  await page.keyboard.press("Escape");
  await see("- /tmp/note [Modified]", ".terminal");
  await page.keyboard.type(":wq\n");
  await see("42é", ".terminal");
  assert.equal(kiln("exec", first, "cat", "/tmp/note"), "xyz");
});

test("what guests and users write stays text", async () => {
  kiln("update", first, "--label", `note=${markup}`);
  const script = `echo '${markup}' | tee /dev/console /tmp/markup; nslookup refused.test; true`;
  kiln("exec", first, "sh", "-c", script);
  await page.keyboard.type("cat /tmp/markup\n");
  await see(markup, ".terminal");
  await see(markup, "dl");
  await press("Console");
  await see(markup, ".log");
  await press("Commands");
  await see(script, "table");
  await press("Output");
  await see(markup, ".log");
  await press("Egress");
  await see("refused.test", "table");
  await shoot("egress");
});

test("leaving the terminal has ended its shell", () => {
  const shells = JSON.parse(kiln("ps", first, "--json")).filter((process) => process.terminal);
  assert.deepEqual(shells.map((process) => Boolean(process.exit)), [true]);
});

test("a build's log arrives while it runs", async () => {
  mkdirSync("context");
  copyFileSync(BUSYBOX, "context/busybox");
  const step = ["/busybox", "sh", "-c", `echo said '${markup}'; /busybox sleep 999`];
  writeFileSync("context/Dockerfile", `FROM scratch\nCOPY busybox /\nRUN ${JSON.stringify(step)}\n`);
  const build = spawn("kiln", ["template", "build", "web", "context"], { stdio: "ignore" });
  const ended = once(build, "exit");
  try {
    await visit("templates");
    await see("running");
    await page.locator("::-p-xpath(//tr[td='web']//a)").click();
    await see(`said ${markup}`, ".log");
    await shoot("templates");
  } finally {
    build.kill("SIGINT");
  }
  assert.deepEqual(await ended, [130, null]);
  await see("failed");
});

test("pause, resume and delete", async () => {
  await visit(`sandboxes/${fork}`);
  await press("Pause");
  await see("paused", ".title");
  assert.equal(stateOf(fork), "paused");
  await press("Resume");
  await see("running", ".title");
  await visit("sandboxes");
  await see(`└ ${fork}`);
  await shoot("sandboxes");
  await visit(`sandboxes/${fork}`);
  await see(fork, ".title");
  await press("Delete");
  await see("Labels", "thead");
  assert.doesNotMatch(kiln("ls", "-q"), new RegExp(fork));
});

test("a sandbox's pages never have the console's origin", async () => {
  const theft = "<title>loaded</title><script>document.title = 'ran in ' + window.origin</script>";
  kiln("exec", first, "sh", "-c", `mkdir -p /www/console; echo "${theft}" >/www/console/index.html; httpd -h /www`);
  const answer = await fetch(`${KILN_URL}/v1/sandboxes/${first}/ingress`, { method: "POST", headers: { Authorization: `Bearer ${KILN_API_KEY}` } });
  const grant = await answer.json();
  const other = await browser.newPage();

  const link = new URL(kiln("url", first, "80"));
  link.pathname = "/console/";
  await other.goto(link.href);
  assert.equal(await other.title(), `ran in ${link.origin}`);
  assert.notEqual(link.origin, KILN_URL);

  await other.setExtraHTTPHeaders({ "Kiln-Sandbox": first, "Kiln-Port": "80", "Kiln-Token": grant.token });
  await other.goto(`${KILN_URL}/console/`);
  assert.deepEqual([await other.title(), await other.evaluate(() => window.origin)], ["loaded", "null"]);
  await other.close();

  const path = "/www/console/index.html";
  const signature = `v1_${createHash("sha256").update(`${path}:read::${grant.agent_token}`).digest("base64").replace(/=+$/, "")}`;
  const file = await fetch(`${KILN_URL}/files?${new URLSearchParams({ path, signature })}`);
  assert.deepEqual([await file.text(), file.headers.get("Content-Security-Policy")], [`${theft}\n`, "sandbox"]);
});

test("a tenant sees its own, and is signed out when its key is revoked", async () => {
  kiln("tenant", "create", "acme");
  const key = JSON.parse(kiln("key", "create", "--tenant", "acme", "--json"));
  await page.bringToFront();
  await press("Sign out");
  await signIn(key.secret);
  await see("There are none.");
  kiln("key", "revoke", key.id);
  await see("API key", "label");
  assert.equal(await page.evaluate(() => sessionStorage.length), 0);
  kiln("rm", ...kiln("ls", "-q").split("\n"));
});
