// The top of the page: what is failing now.

function troubleLine(trouble) {
  const meaning = meaningOf(trouble);
  return html("li", {}, `${count(trouble.count)} × `, code(trouble.cause), meaning && `: ${meaning}.`,
    trouble.culprit && html("div", {}, "The time went to ", html("strong", {}, trouble.culprit), "."));
}

function failingRoute(route) {
  const onlyObserved = route.troubles.every(({ mode }) => mode === "observe");
  const share = `${percent(route.failed / route.judged)} ${onlyObserved ? "would have timed out" : "failed"}`;
  return html("div", { class: "case" },
    html("div", { class: "name" }, titleOf(route), small(keyOf(route))),
    html("div", {}, styled(route.state, share), small(`${count(route.failed)} of the last ${count(route.judged)}`),
      small(`began ${roughly(route.began_s)} ago, last seen ${roughly(route.last_s)} ago`)),
    html("ul", {}, ...commonestFirst(route.troubles).map(troubleLine)));
}

function failingUpstream(group) {
  const others = group.count - group.routes.length;
  return html("article", { class: `is-${group.state}` },
    html("h3", {}, group.direction === "inbound" ? "Requests to this service" : `Calls to ${nameOf(group)}`),
    ...group.routes.map(failingRoute),
    others && html("p", { class: "quiet" }, `And ${several(others, "more route")}, in the table below.`));
}

function drawFailing({ failing, history }, isLive, time) {
  const groups = failing.upstreams, others = failing.count - groups.length, state = groups[0]?.state ?? "well";
  const [now, then] = {
    failing: ["Failing now", "Failing"],
    troubled: ["Worth a look now", "Worth a look"],
    well: ["Nothing is failing now", "Nothing was failing"],
  }[state];
  Object.assign(find("#now h2"), { className: isLive ? state : "", textContent: isLive ? now : `${then} at ${time}` });
  const isQuiet = !history.steps.some((step) => step.to < 60 && Object.keys(step).length > 2);
  show(find("#failing"), [
    ...groups.map(failingUpstream),
    others && html("p", { class: "quiet" }, `And ${several(others, "more upstream")}, in the table below.`),
    !groups.length && isQuiet && html("p", { class: "quiet" }, "No request has ended in the last minute."),
  ]);
}
