// Calls a model four times at once, and prints each answer.
import { once } from "node:events";
import http2 from "node:http2";
import { text } from "node:stream/consumers";

const headers = { authorization: `Bearer ${process.env.OPENAI_API_KEY}` };
const path = "/v1/chat/completions";
const ask = (model, stream) => fetch(`https://api.test${path}`, { method: "POST", headers, body: JSON.stringify({ model, stream }) });
const joined = (events) => [...events.matchAll(/^data: ({.*)$/gm)].map((event) => JSON.parse(event[1]).choices[0].delta.content).join("");

async function overHTTP2() {
  const session = http2.connect("https://api.test");
  const request = session.request({ ":method": "POST", ":path": path, ...headers });
  request.end(JSON.stringify({ model: "http2-stream", stream: true }));
  const events = await text(request);
  session.close();
  return joined(events);
}

async function overWebSocket() {
  const socket = new WebSocket("wss://api.test/socket", { headers });
  const [message] = await once(socket, "message");
  socket.close();
  return message.data;
}

const answers = await Promise.all([
  ask("fetch-whole", false).then(async (response) => (await response.json()).choices[0].message.content),
  ask("fetch-stream", true).then(async (response) => joined(await response.text())),
  overHTTP2(),
  overWebSocket(),
]);
console.log(answers.join("\n"));
