// What a page does over time, and how it fails.

import { h, show } from "./dom.js";

export const alerts = h("div", { role: "alert" });

export function report(error) {
  if (error.name === "AbortError") return;
  if (error.code === "unauthorized") dispatchEvent(new CustomEvent("signout", { detail: error.message }));
  else show(alerts, h("p", {}, error.code ? error.message : `The node does not answer: ${error.message}`));
}

// watch loads every few seconds while the tab is shown, until signal ends, and draws what
// has changed. It returns a function that loads at once.
export function watch(signal, load, draw) {
  let drawn;
  let timer;
  let turn = 0;
  let failing = false;
  const refresh = async () => {
    const mine = ++turn;
    clearTimeout(timer);
    try {
      if (!document.hidden || !drawn) {
        const value = await load();
        if (mine !== turn || signal.aborted) return;
        if (failing) show(alerts);
        if (JSON.stringify(value) !== drawn) draw(value);
        drawn = JSON.stringify(value);
        failing = false;
      }
    } catch (error) {
      failing = true;
      report(error);
    }
    if (mine === turn && !signal.aborted) timer = setTimeout(refresh, 3000);
  };
  signal.addEventListener("abort", () => clearTimeout(timer));
  refresh();
  return refresh;
}

// action is a button that waits for its work.
export function action(label, work, attributes = {}) {
  const onclick = async () => {
    button.disabled = true;
    show(alerts);
    await work().catch(report);
    button.disabled = false;
  };
  const button = h("button", { type: "button", onclick, ...attributes }, label);
  return button;
}

// turns returns a function that ends the signal it last gave, and gives another.
export function turns(signal) {
  let latest = new AbortController();
  return () => {
    latest.abort();
    latest = new AbortController();
    return signal ? AbortSignal.any([signal, latest.signal]) : latest.signal;
  };
}
