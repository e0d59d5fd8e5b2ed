// Node's fetch, as one of the clients in clients.py: calls come on stdin, and results go to stdout.
(async () => {
  const results = [];
  for (const { method, url, headers, size, chunked } of JSON.parse(require("fs").readFileSync(0))) {
    const bytes = size ? Buffer.alloc(size, "u") : undefined;
    const body = chunked ? new Blob([bytes]).stream() : bytes;
    try {
      const reply = await fetch(url, { method, headers, body, duplex: "half", redirect: "manual" });
      results.push([reply.status, [...reply.headers], Buffer.from(await reply.arrayBuffer()).toString("base64")]);
    } catch {
      results.push(null);
    }
  }
  console.log(JSON.stringify(results));
})();
