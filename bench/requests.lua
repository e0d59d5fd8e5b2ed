-- For wrk. No two requests have the same path or trace id.
-- Arguments: the number of routes, the query, the body's size, the origin of an absolute target or "",
-- a file of baggage values to take in turn or "", one in how many traces is sampled,
-- how many arrangements of the headers to take in turn, then more header lines.
local count, routes, sampled_every, templates, baggage = 0, 0, 1, {}, {}

function init(args)
  routes, sampled_every = tonumber(args[1]), tonumber(args[6])
  local size = tonumber(args[3])
  local lines = {
    (size > 0 and "POST" or "GET") .. " " .. args[4] .. "/api/v%d/resource%d/%d?" .. args[2] .. " HTTP/1.1",
    "Host: " .. (args[4]:match("//(.*)") or "orders.example:8800"),
    "User-Agent: Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko)",
    "Accept: application/json",
    "Accept-Encoding: gzip, deflate",
    "Accept-Language: en-US,en;q=0.9",
    "Authorization: Bearer " .. string.rep("t0k3n", 24),
    "Cookie: session=8f14e45fceea167a5a36dedd4bea2543; theme=dark",
    "traceparent: 00-%032x-b7ad6b7169203331-0%d",
  }
  if args[5] ~= "" then
    for value in io.lines(args[5]) do table.insert(baggage, value) end
    table.insert(lines, "baggage: %s")
  end
  for index = 8, #args do table.insert(lines, args[index]) end
  if size > 0 then table.insert(lines, "Content-Length: " .. size) end
  math.randomseed(1)
  for _ = 1, tonumber(args[7]) do
    table.insert(templates, table.concat(lines, "\r\n") .. "\r\n\r\n")
    table.insert(lines, math.random(3, 8), table.remove(lines, math.random(3, 8)))
    table.insert(lines, math.random(3, 8), table.remove(lines, math.random(3, 8)))
  end
  body = string.rep("b", size)
  count = os.time() % 100000 * 10000
end

function request()
  count = count + 1
  local route = count * 37 % routes
  local flag = count % sampled_every == 0 and 1 or 0
  local template = templates[math.random(#templates)]
  return string.format(template, route % 3, route, count, count, flag, baggage[count % #baggage + 1]) .. body
end
