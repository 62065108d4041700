// @ts-check
// Runs cells as a browser's console does: with await at the top, and names that may be declared again.
const { execFileSync } = require("node:child_process");
const fs = require("node:fs");
const inspector = require("node:inspector");
const { createRequire } = require("node:module");
const net = require("node:net");
const readline = require("node:readline");
const util = require("node:util");
const vm = require("node:vm");

const [descriptor, language] = process.argv.slice(2);
const session = new inspector.Session();
session.connect();

// Packages are found from the context's folder.
const filename = `${process.cwd()}/cell.js`;
const importModuleDynamically = vm.constants.USE_MAIN_CONTEXT_DEFAULT_LOADER;
const load = vm.runInThisContext("(name, options) => import(name, options)", { filename, importModuleDynamically });
Object.assign(globalThis, { require: createRequire(filename), kiln$import: load });

/** @param {string} code */
function withoutTypes(code) {
  const keepImports = '--tsconfig-raw={"compilerOptions":{"preserveValueImports":true}}';
  try {
    return execFileSync("esbuild", ["--loader=ts", "--log-level=error", keepImports], { input: code, encoding: "utf8", stdio: "pipe", maxBuffer: Infinity });
  } catch (/** @type {any} */ failure) {
    throw new SyntaxError(failure.stderr || failure.message);
  }
}

/**
 * Rewrites import and export, which a script cannot have.
 * @param {string} code
 */
function asScript(code) {
  if (!/\b(import|export)\b/.test(code)) return code;
  /** @type {[number, number, string][]} */
  const edits = [];
  const text = (/** @type {any} */ node) => code.slice(node.start, node.end);
  const visit = (/** @type {any} */ node) => {
    if (node.type === "ImportDeclaration") {
      const options = node.source.value.endsWith(".json") ? ', { with: { type: "json" } }' : "";
      const module = `await kiln$import(${text(node.source)}${options})`;
      const pattern = (/** @type {any} */ s) =>
        s.type === "ImportNamespaceSpecifier" ? s.local.name : `{ ${s.imported ? text(s.imported) : "default"}: ${s.local.name} }`;
      const bindings = node.specifiers.map((/** @type {any} */ s) => `${pattern(s)} = ${module}`);
      edits.push([node.start, node.end, bindings.length ? `var ${bindings.join(", ")};` : `void (${module});`]);
    } else if (node.type === "ImportExpression") {
      edits.push([node.start, node.start + "import".length, "kiln$import"]);
    } else if (node.type === "ExportNamedDeclaration" || node.type === "ExportDefaultDeclaration") {
      edits.push([node.start, node.declaration?.start ?? node.end, ""]);
    }
    for (const child of Object.values(node).flat()) if (child?.type) visit(child);
  };
  try {
    visit(require("acorn").parse(code, { ecmaVersion: "latest", allowImportExportEverywhere: true, allowAwaitOutsideFunction: true }));
  } catch {
    return code; // for Node.js to say what is wrong
  }
  return edits.reduceRight((done, [start, end, replacement]) => done.slice(0, start) + replacement + done.slice(end), code);
}

/**
 * Returns the value that the inspector describes.
 * @param {any} remote
 */
function unwrap({ objectId, value, unserializableValue }) {
  const given = objectId ? { objectId } : { value, unserializableValue };
  session.post("Runtime.evaluate", { expression: "globalThis", objectGroup: "cell" }, (_, { result }) =>
    session.post("Runtime.callFunctionOn", { objectId: result.objectId, functionDeclaration: "function (v) { this.kiln$value = v; }", arguments: [given] }),
  );
  const found = Reflect.get(globalThis, "kiln$value");
  Reflect.deleteProperty(globalThis, "kiln$value");
  session.post("Runtime.releaseObjectGroup", { objectGroup: "cell" });
  return found;
}

let interrupt = () => {};
process.on("SIGINT", () => interrupt());
for (const event of ["uncaughtException", "unhandledRejection"]) process.on(event, (failure) => console.error(failure));

/** @param {string} expression */
function evaluate(expression) {
  return new Promise((resolve, reject) => {
    interrupt = () => reject(new Error("the cell was interrupted"));
    const parameters = { expression, replMode: true, awaitPromise: true, objectGroup: "cell" };
    const start = () =>
      session.post("Runtime.evaluate", parameters, (failure, answer) => {
        if (failure) reject(failure);
        else if (answer.exceptionDetails) reject(unwrap(answer.exceptionDetails.exception));
        else resolve(unwrap(answer.result));
      });
    vm.runInNewContext("start()", { start }, { breakOnSigint: true }); // which stops a loop
  });
}

/** @param {unknown} value */
function results(value) {
  if (value === undefined) return [];
  const result = { type: "result", is_main_result: true, text: typeof value === "string" ? value : util.inspect(value) };
  try {
    const plain = Array.isArray(value) || Object.getPrototypeOf(value) === Object.prototype;
    return [plain ? { ...result, json: JSON.parse(JSON.stringify(value)) } : result];
  } catch {
    return [result];
  }
}

// V8's generator cannot be seeded again, and a fork would draw the same numbers.
const drawn = new BigUint64Array(512);
const random = fs.openSync("/dev/urandom", "r");
let left = 0;
Math.random = () => {
  if (left === 0) left = fs.readSync(random, drawn) / 8;
  return Number(drawn[--left] >> 11n) / 2 ** 53;
};

/** @param {{code: string, env: Record<string, string>, sandboxEnv: Record<string, string> | null}} cell */
async function run({ code, env, sandboxEnv }) {
  if (sandboxEnv) left = 0;
  Object.assign(process.env, sandboxEnv);
  const covered = Object.keys(env).map((name) => ({ name, value: process.env[name] }));
  Object.assign(process.env, env);
  try {
    return results(await evaluate(asScript(language === "typescript" ? withoutTypes(code) : code)));
  } catch (/** @type {any} */ thrown) {
    return [{ type: "error", name: String(thrown?.name ?? "Error"), value: String(thrown?.message ?? thrown), traceback: String(thrown?.stack ?? "") }];
  } finally {
    for (const { name, value } of covered) {
      if (value === undefined) delete process.env[name];
      else process.env[name] = value;
    }
  }
}

const control = new net.Socket({ fd: Number(descriptor) });
readline.createInterface({ input: control }).on("line", async (line) => {
  const events = await run(JSON.parse(line));
  // Output that waits for room in its pipe belongs to this cell.
  await Promise.all([process.stdout, process.stderr].map((stream) => new Promise((written) => stream.write("", written))));
  control.write(`${JSON.stringify(events)}\n`);
});
control.on("close", () => process.exit());
