// Charts over time: what became of requests and calls, and each upstream's concurrency limit and queue.

const PLOT = { width: 600, height: 100, thinnest: 2.5 };
const FATES = [["served", "served"], ["timed_out", "timed out"], ["shed", "shed"], ["failed", "other failures"]];

const roundUp = (value) => {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 3, 4, 5, 6, 8, 10].find((factor) => factor * power >= value);
};
const xAt = (history, secondsAgo) => PLOT.width * Math.max(1 - secondsAgo / history.span_s, 0);

// `parts` are names, values and tooltips, from the bottom up. One failure among thousands still shows.
function column(history, step, top, parts) {
  const left = xAt(history, step.from), width = Math.max(xAt(history, step.to) - left, 1.5);
  const shown = parts.filter(([, value]) => value);
  const heights = shown.map(([, value]) => Math.max(PLOT.height * value / top, PLOT.thinnest));
  const squeeze = Math.min(PLOT.height / sum(heights), 1);
  let y = PLOT.height;
  return shown.map(([name, , tip], at) => svg("rect", {
    class: name, x: Math.min(left, PLOT.width - width), width, height: heights[at] * squeeze,
    y: y -= heights[at] * squeeze,
  }, svg("title", {}, tip)));
}

// It has gaps where there is no value.
function stepLine(history, name, top, values) {
  const moves = history.steps.map((step, at) => values[at] ? `${values[at - 1] ? "L" : "M"}${xAt(history, step.from)} `
    + `${PLOT.height * (1 - values[at] / top)}H${Math.max(xAt(history, step.to), xAt(history, step.from) + 1.5)}` : "");
  return values.some(Boolean) && svg("path", { class: name, d: moves.join("") });
}

const figure = (name, value, words) => html("li", { class: name }, html("strong", {}, value), ` ${words}`);

function chartCard(history, id, title, scale, figures, shapes, ...notes) {
  return html("section", { "data-chart": id },
    html("h2", {}, title),
    html("ul", { class: "legend" }, ...figures),
    html("div", { class: "plot" }, small(scale), drawing(`${title}, over time`, PLOT.width, PLOT.height, ...shapes)),
    html("div", { class: "times" }, small(`${roughly(history.span_s)} ago`), small("latest")),
    ...notes);
}

function trafficCard(history, direction, ...notes) {
  const of = (counts, fate) => counts[`${direction}.${fate}`] ?? 0;
  const rate = (step, fate) => of(step, fate) / Math.max(step.from - step.to, 1);
  const late = history.steps.map((step) => rate(step, "late"));
  const top = roundUp(Math.max(1, ...late, ...history.steps.map((step) => sum(FATES.map(([fate]) => rate(step, fate))))));
  const columns = history.steps.flatMap((step) => column(history, step, top, FATES.map(([fate, words]) =>
    [fate, rate(step, fate), `${count(of(step, fate))} ${words} in ${roughly(step.from - step.to)}`])));
  const observed = of(history.totals, "observed");
  return chartCard(history, direction, direction === "inbound" ? "Requests" : "Calls", `${count(top)} a second`,
    [...FATES.map(([fate, words]) => figure(fate, count(of(history.totals, fate)), words)),
      figure("late-line", count(of(history.totals, "late")), "late replies")],
    [...columns, stepLine(history, "late-line", top, late.map((value) => value && Math.max(value, top / 25)))],
    observed && html("p", { class: "quiet" }, `${count(observed)} passed a limit that is only observed.`),
    ...notes);
}

function loadCard(history, load) {
  const steps = load.steps.map((step) => step ?? [0, 0, null]), limits = steps.map(([, , limit]) => limit);
  const top = roundUp(1.05 * Math.max(1, ...limits, ...steps.map(([queued, working]) => queued + working)));
  const [queued, working, limit] = steps.at(-1);
  const title = `Load on ${load.direction === "inbound" ? "this service" : nameOf(load)}`;
  return chartCard(history, `load ${load.upstream}`, title, `${count(top)} at once`,
    [figure("served", count(working), "at work"), figure("queued", count(queued), "queued"),
      figure("limit-line", limit === null ? "no" : count(limit), "concurrency limit")],
    [...steps.flatMap(([queued, working], at) => column(history, history.steps[at], top,
      [["served", working, `${count(working)} at work`], ["queued", queued, `${count(queued)} queued`]])),
    stepLine(history, "limit-line", top, limits)]);
}

function callNotes({ history, uncalled, directions }) {
  const { calls = 0, linked = 0 } = history.totals, others = uncalled.count - uncalled.names.length;
  const names = [...uncalled.names, ...others ? [`${count(others)} more`] : []].join(", ");
  return [
    calls && directions.includes("inbound") && html("p", { id: "linked" },
      styled(linked ? "" : "troubled", `${percent(linked / calls)} of calls were linked to a request.`),
      !linked && " To share its budget, have the service copy the baggage header from each request to its calls."),
    names && html("p", { id: "uncalled", class: "quiet" }, `No call to ${names} has come since the start. `
      + "If the service makes some, they bypass the sidecar: set http_proxy, and write their URLs with http://."),
  ];
}

function drawHistory(data) {
  const { history, directions } = data;
  show(find("#charts"), [
    ...directions.map((way) => trafficCard(history, way, ...way === "outbound" ? callNotes(data) : [])),
    ...history.loads.map((load) => loadCard(history, load)),
  ]);
}
