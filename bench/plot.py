"""One picture of every ratio to Envoy that a run has measured."""

from html import escape
from math import ceil
from typing import NamedTuple

from bench.setup import ROOT

PATH = ROOT / "docs" / "performance.svg"
WIDTH, LEFT, RIGHT, TOP, ROW = 820, 310, 760, 70, 24

# It has a background of its own, so it is readable even where the page's theme is not the system's.
STYLE = """
svg { --paper: #fff; --ink: #1f2328; --rule: #d1d9e0; --win: #0969da; --loss: #bc4c00 }
@media (prefers-color-scheme: dark) {
  svg { --paper: #0d1117; --ink: #e6edf3; --rule: #3d444d; --win: #4493f8; --loss: #f0883e }
}
text { font: 13px system-ui, sans-serif; fill: var(--ink) }
.paper { fill: var(--paper) } .win { fill: var(--win) } .loss { fill: var(--loss) }
.rule { stroke: var(--rule) } .mark { stroke: var(--ink); stroke-width: 2 }
.envoy { stroke: var(--ink); stroke-dasharray: 3 3 }
"""


class Bar(NamedTuple):
    title: str
    ratio: float
    target: float | None


bars: list[Bar] = []


def note(title: str, cost: dict[str, float], target: float | None, ours: str = "sidecar") -> float | None:
    """`cost` is by proxy, and less is better. Return Envoy's over ours, if both ran."""
    if not {ours, "envoy"} <= cost.keys():
        return None
    bars.append(Bar(title, cost["envoy"] / cost[ours], target))
    return bars[-1].ratio


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def _line(kind: str, x: float, top: float, bottom: float) -> str:
    return f'<path class="{kind}" d="M{x:.0f} {top:.0f}V{bottom:.0f}"/>'


def draw() -> str:
    most = ceil(max(max(bar.ratio, bar.target or 1) for bar in bars))
    unit, bottom = (RIGHT - LEFT) / most, TOP + ROW * len(bars)
    heading = "Envoy's CPU time (or added latency) over the sidecar's: longer is better"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 34}"',
        f'width="{WIDTH}" role="img">',
        f"<title>{escape(heading)}</title><style>{STYLE}</style>",
        '<rect class="paper" width="100%" height="100%"/>',
        text(16, 26, heading),
        text(16, 46, "A solid tick is the target. An orange bar misses it, or loses to Envoy."),
    ]
    for tick in range(0, most + 1, ceil(most / 8)):
        x = LEFT + tick * unit
        parts += [
            _line("rule", x, TOP - 6, bottom),
            text(x, bottom + 18, "1 = Envoy" if tick == 1 else str(tick), "middle"),
        ]
    for position, (title, ratio, target) in enumerate(bars):
        y, kind = TOP + position * ROW, "win" if ratio >= (target or 1) else "loss"
        parts += [
            text(LEFT - 10, y + 13, title, "end"),
            f'<rect class="{kind}" x="{LEFT}" y="{y + 1}" width="{ratio * unit:.0f}" height="15"/>',
            text(WIDTH - 16, y + 13, f"{ratio:.2f}", "end"),
            _line("mark", LEFT + target * unit, y - 2, y + 19) if target else "",
        ]
    return "\n".join([*filter(None, parts), _line("envoy", LEFT + unit, TOP - 6, bottom), "</svg>\n"])
