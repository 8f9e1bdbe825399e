"""The parts of an HTML page with SVG charts. It needs no other file, and reads in light and dark themes."""

import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape

from duplex_bench.results.cut_offs import Point

_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 760px; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; line-height: 1.25 }
h2 { font-size: 1.1rem; margin: 2.2rem 0 .2rem }
p { margin: .3rem 0 .8rem }
.note { border-left: 3px solid #e07b28; padding-left: .8rem }
.wide { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .5rem; border-bottom: 1px solid #7b849440; text-align: right }
th:first-child { text-align: left }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .2rem 1rem }
dt { font-weight: 600 }
dd { margin: 0; overflow-wrap: anywhere }
"""
_WIDTH, _HEIGHT = 720, 320
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 16, 52, 44
_BAR_LEFT, _BAR_STEP = 120, 30
_COLOURS = ("#2f7ed8", "#e07b28", "#2a9d6f", "#b05fc9", "#d64f62", "#a08c2c", "#3aa5b8", "#7b8494")
_INK = "#7b8494"
_MOST_DOTS = 24


def document(title: str, body: Iterable[str]) -> str:
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width"><link rel="icon" href="data:,">'
    top = f"<title>{escape(title)}</title><style>{_STYLE}</style>", f"<h1>{escape(title)}</h1>"
    return "\n".join(['<!doctype html><html lang="en">', head, *top, *body])


def note(text: str) -> str:
    return f'<p class="note">{escape(text)}</p>'


def section(heading: str, explanation: str, *figures: str) -> str:
    wrapped = "".join(f'<div class="wide">{figure}</div>' for figure in figures)
    return f"<h2>{escape(heading)}</h2><p>{escape(explanation)}</p>{wrapped}"


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head = "".join(f"<th>{escape(heading)}</th>" for heading in headings)
    body = "".join(
        f"<tr><th>{escape(label)}</th>{''.join(f'<td>{escape(cell)}</td>' for cell in cells)}</tr>"
        for label, *cells in rows
    )
    return f"<table><tr>{head}</tr>{body}</table>"


def facts(rows: Iterable[tuple[str, str]]) -> str:
    return f"<dl>{''.join(f'<dt>{escape(name)}</dt><dd>{escape(value)}</dd>' for name, value in rows)}</dl>"


Points = Sequence[tuple[float, float]]


def curves(title: str, series: Mapping[str, Points], x_label: str, y_label: str, limit: float | None = None) -> str:
    """Both axes start at zero. `limit` is drawn as a dashed line."""
    series = {name: points for name, points in series.items() if points}
    every = [point for points in series.values() for point in points]
    x_ticks = _ticks(max((x for x, _ in every), default=1), 8, least_step=1)
    y_ticks = _ticks(max([limit or 0, *(y for _, y in every)]), 6)
    floor = _HEIGHT - _BOTTOM

    def across(x: float) -> float:
        return _LEFT + (_WIDTH - _LEFT - _RIGHT) * x / x_ticks[-1]

    def up(y: float) -> float:
        return floor - (floor - _TOP) * y / y_ticks[-1]

    def rule(y: float, style: str) -> str:
        return f'<path d="M{_LEFT} {up(y):.1f}H{_WIDTH - _RIGHT}" stroke="{_INK}" {style}/>'

    parts = [_text(_LEFT - 8, _TOP - 14, y_label, "end"), _text((_WIDTH + _LEFT) / 2, _HEIGHT - 6, x_label, "middle")]
    parts += [rule(y, 'opacity=".25"') + _text(_LEFT - 8, up(y) + 4, f"{y:g}", "end") for y in y_ticks]
    parts += [_text(across(x), floor + 18, f"{x:g}", "middle") for x in x_ticks]
    if limit:
        parts += [rule(limit, 'stroke-dasharray="6 4"'), _text(_LEFT + 6, up(limit) - 6, "limit")]
    for index, (name, points) in enumerate(series.items()):
        path = " ".join(f"{across(x):.1f},{up(y):.1f}" for x, y in points)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{_colour(index)}" stroke-width="2"/>')
        for x, y in points if len(points) <= _MOST_DOTS else ():
            tip = f"<title>{escape(name)}: {y:.4g} at {x:g}</title>"
            parts.append(f'<circle cx="{across(x):.1f}" cy="{up(y):.1f}" r="4" fill="{_colour(index)}">{tip}</circle>')
    return _svg(title, _HEIGHT, [*_legend(series, _LEFT), *parts])


def cut_off_curves(series: Mapping[str, Sequence[Point]]) -> str:
    lines = {name: [(each.mean_wait_ms, 100 * each.cut_off_share) for each in line] for name, line in series.items()}
    return curves("Cut-offs against wait", lines, "mean wait after a true end, ms", "cut, %")


def stacked_bars(title: str, bars: Mapping[str, Mapping[str, float]], unit: str) -> str:
    names = list(dict.fromkeys(name for bar in bars.values() for name in bar))
    scale = (_WIDTH - _BAR_LEFT - 80) / (max((sum(bar.values()) for bar in bars.values()), default=0) or 1)
    parts = _legend(names, 8)
    for row, (label, bar) in enumerate(bars.items()):
        x, y = float(_BAR_LEFT), 36 + row * _BAR_STEP
        parts.append(_text(x - 8, y + 15, label, "end"))
        for name, value in bar.items():
            shape = f'x="{x:.1f}" y="{y}" width="{value * scale:.1f}" height="22" fill="{_colour(names.index(name))}"'
            parts.append(f"<rect {shape}><title>{escape(name)}: {value:.4g} {unit}</title></rect>")
            x += value * scale
        parts.append(_text(x + 6, y + 15, f"{sum(bar.values()):.0f} {unit}"))
    return _svg(title, 40 + len(bars) * _BAR_STEP, parts)


def _ticks(top: float, most: int, least_step: float = 0) -> list[float]:
    """Round values from zero to at least `top`."""
    top = top if top > 0 else 1
    power = 10 ** math.floor(math.log10(top / most))
    step = max(least_step, next(factor * power for factor in (1, 2, 5, 10) if factor * power * most >= top))
    return [index * step for index in range(math.ceil(top / step) + 1)]


def _legend(names: Iterable[str], x: float) -> list[str]:
    parts = []
    for index, name in enumerate(names):
        parts += [f'<rect x="{x:g}" y="8" width="10" height="10" fill="{_colour(index)}"/>', _text(x + 14, 18, name)]
        x += 30 + 7.5 * len(name)
    return parts


def _colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def _text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(words)}</text>'


def _svg(title: str, height: int, parts: Sequence[str]) -> str:
    frame = f'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" width="{_WIDTH}"'
    style = f'font-family="system-ui, sans-serif" font-size="13" fill="{_INK}"'
    return "\n".join([f'<svg {frame} {style} role="img" aria-label="{escape(title)}">', *parts, "</svg>\n"])
