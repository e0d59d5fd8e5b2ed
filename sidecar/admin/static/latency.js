// One route's latency against its limit.

// It runs from a thousandth of the limit to thirty times it, so every row has its line in one place.
const SCALE = { width: 360, height: 44, least: 1e-3, most: 30 };
const TICKS = [[0.01, "1%"], [0.1, "10%"], [1, "limit"], [10, "10×"]];
// In the order of activity.py.
const KINDS = [["served", "answered in"], ["late", "late, after"], ["unseen", "still running after"]];
const UNSEEN = 2;

const limitOf = (route) => route.timeout_ms + (route.upload_ms ?? 0); // durations include the upload
const xOf = (share) => SCALE.width * Math.log(Math.min(Math.max(share, SCALE.least), SCALE.most) / SCALE.least)
  / Math.log(SCALE.most / SCALE.least);

// The quickest first. A bucket stands for its mean, which never lies outside what was measured.
const bucketsOf = (route, bounds) => route.buckets
  .map(([index, kind, size, ms]) => ({ kind, size, ms, low: bounds[index - 1] ?? 0, high: bounds[index] ?? ms }))
  .sort((a, b) => a.ms - b.ms);

// It is only a lower bound if it would move with the requests that were never seen to end.
function percentile(buckets, share) {
  const wanted = sum(buckets.map(({ size }) => size)) * share - 1e-9;
  let passed = 0, seen = 0;
  for (const { kind, size, ms } of buckets) {
    passed += size;
    seen += kind === UNSEEN ? 0 : size;
    if (passed >= wanted) return { ms, sign: seen < wanted ? "≥ " : "" };
  }
  return null;
}

// A bucket that straddles the limit is drawn on the side where its mean is.
function barsOf(buckets, limit) {
  const line = xOf(1), bars = new Map();
  for (const bucket of buckets) {
    const [start, end] = bucket.ms <= limit ? [0, line] : [line, SCALE.width];
    const left = Math.min(Math.max(xOf(bucket.low / limit), start), end - 4);
    const right = Math.min(Math.max(xOf(bucket.high / limit), left + 4), end);
    if (!bars.has(left)) bars.set(left, { left, parts: new Map() });
    const { parts } = Object.assign(bars.get(left), { right }), part = parts.get(bucket.kind) ?? { size: 0, ms: 0 };
    parts.set(bucket.kind, { size: part.size + bucket.size, ms: part.ms + bucket.ms * bucket.size });
  }
  return [...bars.values()].map((bar) => ({ ...bar, size: sum([...bar.parts.values()].map(({ size }) => size)) }));
}

function latencyChart(route, buckets) {
  const { width, height } = SCALE, line = xOf(1), bars = barsOf(buckets, limitOf(route));
  const tallest = Math.max(...bars.map(({ size }) => size));
  const shapes = bars.flatMap((bar) => {
    const whole = Math.max((height - 8) * Math.log1p(bar.size) / Math.log1p(tallest), 3 * bar.parts.size);
    const weight = sum([...bar.parts.values()].map(({ size }) => Math.log1p(size)));
    let y = height - 2;
    return [...bar.parts].map(([kind, { size, ms }]) => {
      const tall = whole * Math.log1p(size) / weight, [name, words] = KINDS[kind];
      return svg("rect", { class: name, x: bar.left, y: y -= tall, width: bar.right - bar.left - 0.5, height: tall },
        svg("title", {}, `${count(size)} ${words} about ${duration(ms / size)}`));
    });
  });
  return drawing(`Latency of ${route.route} against its limit`, width, height,
    svg("rect", { class: "beyond", x: line, width: width - line, height }),
    ...TICKS.map(([share]) => svg("line", { class: "tick", x1: xOf(share), x2: xOf(share), y2: height })),
    ...shapes,
    svg("line", { class: "limit", x1: line, x2: line, y2: height }));
}

find("#axis").append(...TICKS.map(([share, text]) =>
  svg("text", { x: `${100 * xOf(share) / SCALE.width}%`, y: 14, class: share === 1 ? "at-limit" : "" }, text)));
