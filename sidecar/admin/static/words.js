// Numbers, names and causes, in words. The filter in search.py knows the same names.

const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);
const count = (number) => (number ?? 0).toLocaleString("en");
const several = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const clock = (time) => new Date(time).toLocaleTimeString("en-GB");

function percent(share) {
  const rounded = Number((share * 100).toPrecision(2));
  return share > 0 && share < 0.001 ? "< 0.1%" : `${count(share < 1 ? Math.min(rounded, 99) : rounded)}%`;
}

function duration(ms, digits = 3) {
  const [unit, size] = [["d", 864e5], ["h", 36e5], ["min", 6e4], ["s", 1e3]].find(([, size]) => ms >= size)
    ?? ["ms", 1];
  return `${Number((ms / size).toPrecision(digits))} ${unit}`;
}
const roughly = (seconds) => duration(Math.max(Math.round(seconds), 1) * 1000, 2);

const nameOf = ({ upstream }) => upstream === "other" ? "a host that is not listed" : upstream;
const wayOf = (route) => route.direction === "inbound" ? "" : `call to ${nameOf(route)}`;
const titleOf = (route) => route.key ? code(route.route) : "any other request";
const keyOf = (route) => route.key !== route.route && route.key;

const WHOSE_LIMIT = {
  route: "the route's limit",
  default: "the default limit",
  caller: "the caller's deadline",
  parent: "its parent request's deadline",
};
const MEANINGS = {
  inner_timeout: "a limit further in passed",
  call_timeout: "it failed after one of its calls had timed out",
  shed: "the upstream had no room in time",
  overloaded: "the sidecar was at one of its own limits",
  connection_refused: "the upstream is not accepting connections",
  connection_lost: "the upstream broke off",
  dns_error: "the upstream's name was not found",
  tls_error: "the TLS handshake failed",
  bad_response: "the reply was not valid HTTP",
  bad_request: "the request was not valid",
  caller_gone: "the caller hung up",
};

// Of a trouble, or of a recent timeout.
function meaningOf({ cause, limit_source: source, limit_ms: limit, mode }) {
  if (/^(grpc )?\d+$/.test(cause)) return "the upstream's own answer";
  if (!source) return MEANINGS[cause] ?? "";
  const passed = `${WHOSE_LIMIT[source]}${limit === undefined ? "" : ` of ${duration(limit, 5)}`} passed`;
  return mode === "observe" ? `${passed}, but it is only observed: nothing was cut` : passed;
}
const commonestFirst = (troubles) => [...troubles].sort((a, b) => b.count - a.count);
