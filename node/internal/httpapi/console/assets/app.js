// Signing in, and choosing a page by the address's fragment.

import { call, remember, session } from "./api.js";
import { h, note, show } from "./dom.js";
import { overviewPage } from "./overview.js";
import { sandboxPage } from "./sandbox.js";
import { sandboxesPage } from "./sandboxes.js";
import { keyOnReturn, leaveFor, providers, signOff } from "./signon.js";
import { templatesPage } from "./templates.js";
import { alerts, report, turns } from "./work.js";

const pages = { overview: overviewPage, sandboxes: sandboxesPage, templates: templatesPage };
const nextTurn = turns();
const brand = () => h("strong", { class: "brand" }, h("img", { src: "assets/icon.svg", alt: "" }), "Kiln");

// offerProviders fills an element once the node has named some.
async function offerProviders(element) {
  const named = await providers().catch(() => []);
  if (named.length === 0) return;
  const tenant = h("input", { id: "tenant", autocomplete: "off", placeholder: "If you have several" });
  const button = ({ name }) => {
    const onclick = () => leaveFor(name, tenant.value.trim()).catch((error) => signOut(error.message));
    return h("button", { type: "button", onclick }, `Sign in with ${name}`);
  };
  show(element, h("label", { for: "tenant" }, "Tenant"), tenant, named.map(button), note("Or use a key."));
}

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
  const offers = h("div", { class: "providers" });
  offerProviders(offers);
  show(
    document.body,
    h(
      "form",
      { class: "sign-in", onsubmit },
      brand(),
      offers,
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
    const onclick = () => {
      // An unreachable node must not keep anyone signed in. The key then ends when it expires.
      if (node.principal) signOff(session.key).catch(() => {});
      signOut();
    };
    const who = node.principal && h("span", {}, node.principal.name ?? node.principal.subject);
    const leave = h("button", { type: "button", onclick }, "Sign out");
    show(document.body, h("header", {}, brand(), h("nav", {}, links), await tenantChoice(node), who, leave), alerts, h("main"));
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
keyOnReturn().then(
  (key) => {
    if (key) remember("key", key);
    return start();
  },
  (error) => signOut(error.message),
);
