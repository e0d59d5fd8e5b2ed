"""Two pictures of goodput, side by side: against the load offered, and second by second through a surge."""

from collections.abc import Callable
from math import log

from bench.plot import STYLE, text
from bench.setup import ROOT

PATH = ROOT / "docs" / "overload.svg"
WIDTH, HEIGHT, TOP, BOTTOM, PANEL, MOST = 760, 340, 84, 290, 300, 125

Series = dict[str, list[tuple[float, float]]]
by_load: Series = {}
by_time: Series = {}

_PENS = {
    "sidecar": 'stroke="var(--win)" stroke-width="3.5"',
    "envoy": 'stroke="var(--loss)" stroke-width="2"',
    "envoy, adaptive": 'stroke="var(--loss)" stroke-width="2" stroke-dasharray="6 4"',
    "haproxy, tuned": 'stroke="var(--ink)" stroke-width="1.5" stroke-dasharray="2 3"',
}


def _y(percent: float) -> float:
    return BOTTOM - (BOTTOM - TOP) * min(percent, MOST) / MOST


def _panel(
    left: int, series: Series, share: Callable[[float], float], ticks: dict[float, str], title: str
) -> list[str]:
    parts = [text(left + PANEL / 2, BOTTOM + 38, title, "middle")]
    for percent in (0, 50, 100):
        parts.append(f'<path class="rule" d="M{left} {_y(percent):.0f}h{PANEL}"/>')
        parts.append(text(left - 6, _y(percent) + 4, f"{percent}%", "end"))
    parts += [text(left + PANEL * share(x), BOTTOM + 18, label, "middle") for x, label in ticks.items()]
    for name in reversed(_PENS):
        points = " ".join(f"{left + PANEL * share(x):.0f},{_y(y):.0f}" for x, y in series.get(name, ()))
        parts.append(f'<polyline fill="none" stroke-linejoin="round" {_PENS[name]} points="{points}"/>')
    return parts


def draw() -> str:
    heading = "Replies within their limit, as a share of the service's capacity"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" width="{WIDTH}" role="img">',
        f"<title>{heading}</title><style>{STYLE}</style>",
        '<rect class="paper" width="100%" height="100%"/>',
        text(16, 26, heading),
    ]
    for position, (name, pen) in enumerate(_PENS.items()):
        x = 16 + 170 * position
        parts += [f'<path {pen} d="M{x} 50h28"/>', text(x + 34, 54, name)]
    loads = {load: f"{load}x" for load in (0.5, 1, 2, 4, 10)}
    parts += _panel(56, by_load, lambda load: log(2 * load, 20), loads, "Load offered, over capacity")
    seconds = {second: f"{second} s" for second in (0, 5, 10, 15)}
    parts += _panel(440, by_time, lambda s: s / 19, seconds, "Load is 0.6x, and 2x from 5 to 15 s")
    return "\n".join([*parts, "</svg>\n"])
