// Signing in, and choosing a page by the address's fragment.

import { call, remember, session } from "./api.js";
import { h, note, show } from "./dom.js";
import { overviewPage } from "./overview.js";
import { sandboxPage } from "./sandbox.js";
import { sandboxesPage } from "./sandboxes.js";
import { templatesPage } from "./templates.js";
import { alerts, report, turns } from "./work.js";

const pages = { overview: overviewPage, sandboxes: sandboxesPage, templates: templatesPage };
const nextTurn = turns();
const brand = () => h("strong", { class: "brand" }, h("img", { src: "assets/icon.svg", alt: "" }), "Kiln");

function signOut(reason) {
  nextTurn();
  remember("key", null);
  remember("tenant", null);
  const key = h("input", { id: "key", type: "password", autocomplete: "off", required: true });
  const onsubmit = (event) => {
    event.preventDefault();
    remember("key", key.value.trim());
    start();
  };
  show(
    document.body,
    h(
      "form",
      { class: "sign-in", onsubmit },
      brand(),
      h("label", { for: "key" }, "API key"),
      key,
      h("button", { type: "submit" }, "Sign in"),
      reason && h("div", { role: "alert" }, h("p", {}, reason)),
      note("A node's first key is in admin.key, in its data folder. This tab keeps it until it is closed."),
    ),
  );
  key.focus();
}

async function tenantChoice(node) {
  if (!session.operator) return h("span", {}, node.tenant);
  const { tenants } = await call("tenants");
  const onchange = (event) => {
    remember("tenant", event.target.value);
    location.hash = location.hash.split("/")[0];
    start();
  };
  const options = tenants.map(({ name }) => h("option", { selected: name === node.tenant }, name));
  return h("select", { "aria-label": "Tenant", onchange }, options);
}

async function start() {
  if (!session.key) return signOut();
  try {
    const node = await call("node");
    session.operator = node.scope === "operator";
    const links = Object.keys(pages).map((name) => h("a", { href: `#${name}` }, name));
    const leave = h("button", { type: "button", onclick: () => signOut() }, "Sign out");
    show(document.body, h("header", {}, brand(), h("nav", {}, links), await tenantChoice(node), leave), alerts, h("main"));
    turn();
  } catch (error) {
    if (error.code === "tenant_not_found" && session.tenant) {
      remember("tenant", null);
      return start();
    }
    signOut(error.message);
  }
}

function turn() {
  const main = document.querySelector("main");
  if (!main) return;
  const [wanted, id] = location.hash.slice(1).split("/");
  const name = Object.hasOwn(pages, wanted) ? wanted : "overview";
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${name}` ? "page" : null;
  const page = name === "sandboxes" && id ? sandboxPage : pages[name];
  show(alerts);
  show(main, page(nextTurn(), id));
}

addEventListener("hashchange", turn);
addEventListener("pagehide", () => nextTurn());
addEventListener("signout", (event) => signOut(event.detail));
addEventListener("unhandledrejection", (event) => {
  event.preventDefault();
  report(event.reason);
});
start();
