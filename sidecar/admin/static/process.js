// The sidecar itself: its config, its certificates and its spans.

const facts = (pairs) =>
  pairs.filter(Boolean).flatMap(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]);
const banner = (title, ...more) => html("div", { class: "alert" }, html("strong", {}, title), " ", ...more);

function drawProcess({ process, route_counts: routes, certificates, spans }) {
  const { config } = process, now = Date.parse(process.time) / 1000;
  const since = (time) => roughly(now - Date.parse(time) / 1000);
  document.title = `${process.service} · deadline-sidecar`;
  find("#service").textContent = process.service;
  find("#about").textContent = `deadline-sidecar ${process.version} · up ${since(process.started)}`;
  show(find("#config"), facts([
    ["State", config.rejected ? styled("failing", "file rejected")
      : config.restart_needed.length ? styled("troubled", "restart needed") : styled("well", "in force")],
    ["Loaded", styled("", `${since(config.loaded)} ago, `, code(config.digest))],
    ["Reloads", `${count(config.reloads.ok)} ok, ${count(config.reloads.rejected)} rejected`],
    ["Mode", routes.observed === routes.all ? "observe"
      : routes.observed ? `enforce, ${count(routes.observed)} observed` : "enforce"],
  ]));

  const validity = Object.entries(certificates).map(([key, [from, until]]) =>
    ({ key, until, fault: now > until ? "has expired" : now < from && "is not valid yet" }));
  show(find("#process"), facts([
    ["Timers run late by at most", duration(process.loop_lag_ms, 2)],
    ["Spans", spans ? `${count(spans.exported)} exported, ${count(spans.dropped)} dropped` : "tracing is off"],
    ...validity.map(({ key, until, fault }) =>
      [`Certificate of ${key}`, fault ? styled("failing", fault) : `expires in ${roughly(until - now)}`]),
  ]));

  show(find("#alerts"), [
    !process.ready && banner("Shutting down."),
    config.rejected && banner(`The config was rejected at ${clock(config.rejected.time)}.`, "The last good one is in force.",
      config.rejected.errors ? html("pre", {}, config.rejected.errors.join("\n")) : " Its mistakes are in the log."),
    config.restart_needed.length && banner("A restart is needed", `for ${config.restart_needed.join(", ")}.`),
    ...validity.map(({ key, fault }) => fault && banner(`The certificate of ${key} ${fault}.`)),
  ]);
}
