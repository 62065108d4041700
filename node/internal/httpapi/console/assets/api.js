// Calls to /v1. The key lasts as long as the tab, and is never a cookie, so no other page
// can have the browser send it.

export const session = {
  key: sessionStorage.getItem("key"),
  tenant: sessionStorage.getItem("tenant"),
  operator: false,
};

export function remember(name, value) {
  session[name] = value;
  if (value) sessionStorage.setItem(name, value);
  else sessionStorage.removeItem(name);
}

export class Problem extends Error {
  constructor({ detail, code }) {
    super(detail);
    this.code = code;
  }
}

// route escapes each value that is put into a path.
export const route = (parts, ...values) => String.raw({ raw: parts }, ...values.map(encodeURIComponent));

export async function send(path, { json, ...options } = {}) {
  const headers = { Authorization: `Bearer ${session.key}` };
  if (session.tenant) headers["Kiln-Tenant"] = session.tenant;
  if (json) {
    headers["Content-Type"] = "application/json";
    Object.assign(options, { method: "POST", body: JSON.stringify(json) });
  }
  const response = await fetch(`../v1/${path}`, { ...options, headers, cache: "no-store" });
  if (!response.ok) {
    throw new Problem(await response.json().catch(() => ({ detail: `The answer was ${response.status}.` })));
  }
  return response;
}

export const call = async (path, options) => (await send(path, options)).json();

// lines yields the values of a stream, and throws the error that ends one.
export async function* lines(path, options) {
  const reader = (await send(path, options)).body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const whole = (rest + read.value).split("\n");
    rest = whole.pop();
    for (const line of whole.filter(Boolean)) {
      const value = JSON.parse(line);
      if (value.error) throw new Problem(value.error);
      yield value;
    }
  }
}

export const bytesOf = (base64) => Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
