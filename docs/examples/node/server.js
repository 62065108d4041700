// Counts its visits in memory, which a pause keeps and a fork copies.
const http = require("node:http");
const os = require("node:os");

let visits = 0;

http
  .createServer((request, response) => {
    if (request.url !== "/health") {
      visits++;
    }
    // Each sandbox has its own host name, so this is read for every request.
    response.end(`visit ${visits} to ${os.hostname()}\n`);
  })
  .listen(3000);
