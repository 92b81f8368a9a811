"""The comparison with the peers as an SVG bar chart, on a logarithmic scale."""

import math
from html import escape

from contrib.benchmarks.report import measured_rows, number
from contrib.benchmarks.results import Results
from contrib.benchmarks.rows import SIDES, Versus

_WIDTH, _TOP, _BOTTOM, _ROW = 960, 64, 34, 26
_TITLES_END, _PLOT_START, _PLOT_END = 384, 540, 885
_INK, _FAINT, _GRID, _AHEAD, _BEHIND = "#1f2328", "#59636e", "#d8dee4", "#2f7f6f", "#c9703a"
_TICKS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


def _text(x: float, y: float, text: str, anchor: str = "start", colour: str = _INK) -> str:
    place = f'x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"'
    return f'<text {place} fill="{colour}">{escape(text)}</text>'


def _box(left: float, right: float, top: float, height: float, colour: str) -> str:
    place = f'x="{left:.1f}" y="{top:.0f}" width="{right - left:.1f}" height="{height:.0f}"'
    return f'<rect {place} fill="{colour}"/>'


def _closest(results: Results) -> list[tuple[Versus, float]]:
    """The rows that have a target, and for each workload that of the peer that does best."""
    rows = [(r, r.value(samples)) for r, samples in measured_rows(results) if isinstance(r, Versus)]
    return [
        (row, ratio)
        for row, ratio in rows
        if row.target or ratio == min(other for r, other in rows if r.title == row.title)
    ]


def chart(results: Results) -> str:
    """Draw how many times as much as Jianmu each peer needs."""
    rows = _closest(results)
    shown = [ratio for _, ratio in rows] + [row.target for row, _ in rows if row.target]
    low, high = min([0.5, *shown]), max([10, *shown])
    plot_height = _ROW * len(rows)
    height = _TOP + plot_height + _BOTTOM

    def x_of(ratio: float) -> float:
        return _PLOT_START + (_PLOT_END - _PLOT_START) * math.log(ratio / low, high / low)

    title = "The peer's time or memory, as a multiple of Jianmu's"
    legend = "Right of 1×, Jianmu needs less. A black mark is a target. The scale is logarithmic."
    parts = [
        _box(0, _WIDTH, 0, height, "#fff"),
        f'<g font-size="16" font-weight="600">{_text(16, 26, title)}</g>',
        _text(16, 46, legend, colour=_FAINT),
    ]
    for tick in (each for each in _TICKS if low <= each <= high):
        x = x_of(tick)
        parts.append(_box(x - 0.5, x + 0.5, _TOP, plot_height, _FAINT if tick == 1 else _GRID))
        parts.append(_text(x, _TOP + plot_height + 18, f"{tick:g}×", "middle", _FAINT))
    for place, (row, ratio) in enumerate(rows):
        top, ahead = _TOP + place * _ROW, ratio >= 1
        left, right = sorted((x_of(1), x_of(ratio)))
        parts += [
            _text(_TITLES_END, top + 17, row.title, "end"),
            _text(_TITLES_END + 14, top + 17, SIDES[row.peer.side], colour=_FAINT),
            _box(left, right, top + 5, _ROW - 10, _AHEAD if ahead else _BEHIND),
        ]
        if row.target:
            x = x_of(row.target)
            parts.append(_box(x - 1, x + 1, top + 2, _ROW - 4, _INK))
        parts.append(_text(_WIDTH - 16, top + 17, f"{number(ratio)}×", "end"))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" role="img" '
        f'font-family="Helvetica, Arial, sans-serif" font-size="13">\n<title>{title}</title>\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )
