// The twin of apps.py, for Node.
const crypto = require("crypto");
const http = require("http");
const zlib = require("zlib");

const pages = {
  "/big": (reply) => reply.end(Buffer.alloc(3072000, "0123456789")),
  "/chunked": (reply) => { reply.write("one "); reply.write("two "); reply.end("three"); },
  "/gzip": (reply) => reply.writeHead(200, { "Content-Encoding": "gzip" }).end(zlib.gzipSync("squeezed")),
  "/cookies": (reply) => reply.writeHead(200, { "Set-Cookie": ["a=1", "b=2"], "X-Long": "l".repeat(9000) }).end("ok"),
  "/empty": (reply) => reply.writeHead(204).end(),
  "/redirect": (reply) => reply.writeHead(307, { Location: "/elsewhere" }).end(),
  "/refuse": (reply) => reply.writeHead(413, { Connection: "close" }).end("no"),
  "/cut": (reply) => reply.write("one ", () => reply.destroy()),
  "/events": (reply) => {
    reply.writeHead(200, { "Content-Type": "text/event-stream" }).write("data: 1\n\n");
    setTimeout(() => reply.end("data: 2\n\n"), 700);
  },
  "/slow": (reply) => setTimeout(() => reply.end("late"), 700),
};

http.createServer((request, reply) => {
  if (pages[request.url]) return pages[request.url](reply);
  const hash = crypto.createHash("sha256");
  request.on("data", (data) => hash.update(data));
  request.on("end", () => reply.end(`${request.method} ${request.url} ${request.headers["x-my-header"]} ${hash.digest("hex")}`));
}).listen(Number(process.argv[2]), "127.0.0.1");
