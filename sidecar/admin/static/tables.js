// The routes, and the recent timeouts. On a narrow screen each row is a card, and its cells carry their labels.

const FEW_ROWS = 20, MOST_ROWS = 1000;

const cell = (label, kind, ...content) => html("td", { class: kind, "data-label": label }, ...content);

function failuresOf(route) {
  const failed = sum(route.troubles.map((trouble) => trouble.count));
  if (!failed) return [];
  const onlyObserved = route.troubles.every(({ mode }) => mode === "observe");
  const share = `${count(failed)} (${percent(failed / Math.max(route.requests, failed))})${onlyObserved ? " observed" : ""}`;
  return [route.state === "well" ? styled("", share, styled("quiet", ", none now")) : styled(route.state, share),
    ...commonestFirst(route.troubles).map(({ cause, limit_source: source, mode, count: size }) => small(
      [`${count(size)} × ${cause}`, WHOSE_LIMIT[source], mode === "observe" && "not cut"].filter(Boolean).join(", ")))];
}

function routeRow(route, bounds) {
  const buckets = bucketsOf(route, bounds), tail = percentile(buckets, 0.999), failures = failuresOf(route);
  const time = (found) => found ? found.sign + duration(found.ms) : "–";
  return html("tr", {},
    cell("", "name", titleOf(route), small(keyOf(route)), small(wayOf(route))),
    cell("Limit", "number", duration(route.timeout_ms, 5), small(route.upload_ms && `+ ${duration(route.upload_ms)} upload`),
      small(route.mode === "observe" && "observed")),
    cell("", buckets.length ? "latency" : "latency spare", latencyChart(route, buckets)),
    cell("p50", "number", time(percentile(buckets, 0.5))),
    cell("p99.9", "number", time(tail), small(tail && `${percent(tail.ms / limitOf(route))} of limit`)),
    cell("Requests", "number", count(route.requests), small(route.in_flight && `${count(route.in_flight)} in flight`)),
    cell("Failures", failures.length ? "wide" : "spare", ...failures));
}

function drawRoutes({ routes, route_counts: { all, found }, process }, showsAll) {
  show(find("#routes tbody"), routes.map((route) => routeRow(route, process.bounds_ms)));
  Object.assign(find("#more button"), {
    hidden: found <= FEW_ROWS,
    textContent: showsAll ? `Show the first ${FEW_ROWS}`
      : found > MOST_ROWS ? `Show the first ${count(MOST_ROWS)}` : `Show all ${count(found)}`,
  });
  find("#more span").textContent = routes.length === all ? "" : !found ? "No route matches the filter."
    : `${count(routes.length)} of ${count(all)} routes.`;
}

function recentRow(record) {
  const took = duration(record.elapsed_ms), calls = record.calls ?? [];
  const then = {
    running: `still running after ${took}`,
    abandoned: record.cause === "deadline_expired" ? "never sent" : `abandoned after ${took}`,
  }[record.state] ?? `${record.grpc_status ? `grpc ${record.grpc_status}` : record.status} after ${took}`;
  return html("tr", {},
    cell("", "name", code(`${record.method} ${record.path}`), small(wayOf(record)), small(record.request_id)),
    cell("Began", "half", clock(record.started)),
    cell("Cause", "wide", code(record.cause), small(meaningOf(record)),
      small(record.culprit && `The time went to ${record.culprit}.`)),
    cell("Then", "half", then, small(record.detached && "detached")),
    cell("Its calls", calls.length ? "wide" : "spare", ...calls.map((call) =>
      html("div", {}, `${call.upstream} `, code(call.route), styled("quiet", ` ${duration(call.ms)}, ${call.result}`)))));
}

function drawRecent({ recent, process }, isFiltered) {
  find("#recent").hidden = !recent.length;
  find("#no-recent").textContent = recent.length ? "" : !process.local
    ? "They hold paths and ids, so they are shown to 127.0.0.1 and ::1 only, as through kubectl port-forward."
    : isFiltered ? "None matches the filter." : "None.";
  show(find("#recent tbody"), recent.map(recentRow));
}
