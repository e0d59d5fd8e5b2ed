// Fetches the data, and says so whenever what is shown is not live.

const REFRESH_MS = 2000;
const STALE_AFTER_MS = 5000;
const PATIENCE_MS = 15000;
const TYPING_MS = 200;

// The choices are kept in the address, so that they outlive a reload and can be passed on.
const choices = new URLSearchParams(location.search);
const view = { data: null, askedAt: 0, chosen: choices, failed: false, paused: false, timer: 0, fetching: null };

function drawFreshness() {
  const { data, failed, paused } = view, age = Date.now() - view.askedAt;
  const why = paused ? "Paused." : failed ? "The sidecar is not answering."
    : data && age > STALE_AFTER_MS && "This is not live: the sidecar has not answered lately.";
  const time = data && clock(data.process.time);
  document.body.classList.toggle("stale", Boolean(why));
  show(find("#freshness"), [why && banner(why, data && `This is how it was at ${time}.`)]);
  if (data) drawFailing(data, !why, time);
}

function draw() {
  const { data, chosen } = view, wholeLife = chosen.get("since") === "start";
  drawFreshness();
  find("#recently").setAttribute("aria-pressed", !wholeLife);
  find("#since-start").setAttribute("aria-pressed", wholeLife);
  if (!data) return;
  find("main").hidden = false;
  drawProcess(data);
  drawHistory(data);
  drawRoutes(data, chosen.has("rows"));
  drawRecent(data, chosen.has("filter"));
}

// A later call takes over from an earlier one. The address is relative, so that it works under a proxy's prefix.
async function load() {
  clearTimeout(view.timer);
  view.fetching?.abort();
  const fetching = view.fetching = new AbortController(), askedAt = Date.now(), chosen = new URLSearchParams(choices);
  const patience = setTimeout(() => fetching.abort(), PATIENCE_MS);
  const found = await fetch(`overview?${chosen}`, { signal: fetching.signal })
    .then((reply) => reply.ok ? reply.json() : null).catch(() => null);
  clearTimeout(patience);
  if (view.fetching !== fetching) return;
  Object.assign(view, found && { data: found, askedAt, chosen }, { failed: !found });
  view.timer = setTimeout(refresh, REFRESH_MS);
  draw();
}

function refresh() {
  if (!view.paused && !document.hidden) load();
}

function choose(name, value, afterMs = 0) {
  if (value) choices.set(name, value);
  else choices.delete(name);
  window.history.replaceState(null, "", `${location.pathname}${String(choices) && `?${choices}`}`);
  clearTimeout(view.timer);
  view.fetching?.abort();
  view.fetching = null;
  view.timer = setTimeout(load, afterMs);
}

find("#filter").value = choices.get("filter") ?? "";
find("#filter").addEventListener("input", ({ target }) => choose("filter", target.value.trim(), TYPING_MS));
find("#recently").addEventListener("click", () => choose("since", ""));
find("#since-start").addEventListener("click", () => choose("since", "start"));
find("#more button").addEventListener("click", () => choose("rows", choices.has("rows") ? "" : MOST_ROWS));
find("#pause").addEventListener("click", ({ target }) => {
  view.paused = !view.paused;
  target.textContent = view.paused ? "Resume" : "Pause";
  drawFreshness();
  refresh();
});
document.addEventListener("visibilitychange", () => {
  drawFreshness();
  refresh();
});
setInterval(drawFreshness, 500);
load();
