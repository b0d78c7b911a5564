"""The two charts of the docs, in SVG."""

import math

from benchmarks.measure import ms

_LEFT, _PANEL, _GAP, _TOP, _ROW = 140, 300, 50, 44, 26
_TICKS = {-6: "1 µs", -3: "1 ms", 0: "1 s"}
_OURS, _THEIRS = "#0b62c4", "#777"


def draw(rows, panels, caption, ours):
    """Draw times as dots on a logarithmic scale.

    `rows` maps a label to its figures, and `panels` a figure to its title.
    """
    width, bottom = _LEFT + len(panels) * (_PANEL + _GAP), _TOP + len(rows) * _ROW
    svg = _Svg(width, bottom + 30)
    parts, text = svg.parts, svg.text

    for column, (key, title) in enumerate(panels.items()):
        left = _LEFT + column * (_PANEL + _GAP)
        text(left, 24, f"{title}, {caption}", 'font-weight="bold"')
        for power, label in _TICKS.items():
            x = left + _PANEL * (power + 6) / 7
            parts.append(f'<path d="M{x:.0f} {_TOP - 6}V{bottom}" stroke="#e4e4e4"/>')
            text(x, bottom + 16, label, 'text-anchor="middle" fill="#666"')
        for number, (label, figures) in enumerate(rows.items()):
            y, colour = _TOP + number * _ROW + 12, _OURS if label in ours else _THEIRS
            if not column:
                text(_LEFT - 12, y + 4, label, 'text-anchor="end"')
            if math.isfinite(figures[key]):
                x = left + _PANEL * (math.log10(figures[key]) + 6) / 7
                parts.append(f'<circle cx="{x:.0f}" cy="{y}" r="5" fill="{colour}"/>')
                text(x + 10, y + 4, ms(figures[key]))
    return str(svg)


def draw_counts(lines, title, ours):
    """Draw how many things have happened by each second. `lines` maps a label to their times."""
    left, right, top, bottom = 50, 620, 50, 270
    longest, most = max(times[-1] for times in lines.values()), max(map(len, lines.values()))
    svg = _Svg(right + 60, bottom + 30)

    def x(seconds):
        return left + (right - left) * seconds / longest

    def y(count):
        return bottom - (bottom - top) * count / most

    svg.text(left, 20, title, 'font-weight="bold"')
    for count in range(0, most + 1, most // 4):
        svg.parts.append(f'<path d="M{left} {y(count):.0f}H{right}" stroke="#e4e4e4"/>')
        svg.text(left - 8, y(count) + 4, count, 'text-anchor="end" fill="#666"')
    for seconds in range(0, int(longest) + 1, 10):
        svg.text(x(seconds), bottom + 18, f"{seconds} s", 'text-anchor="middle" fill="#666"')
    for label, times in lines.items():
        colour = _OURS if label == ours else _THEIRS
        steps = {round(x(at)): y(count) for count, at in enumerate(times, 1)}
        path = f"M{left} {bottom}" + "".join(f"H{a}V{b:.0f}" for a, b in steps.items())
        svg.parts.append(f'<path d="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        style = f'text-anchor="middle" fill="{colour}"'
        svg.text(x(times[-1]), top - 8, f"{label}: {times[-1]:.0f} s", style)
    return str(svg)


class _Svg:
    def __init__(self, width, height):
        self.size = f'width="{width}" height="{height}"'
        self.parts = [f'<rect {self.size} fill="#fff"/>']

    def text(self, x, y, words, style=""):
        self.parts.append(f'<text x="{x:.0f}" y="{y:.0f}" {style}>{words}</text>')

    def __str__(self):
        how = f'xmlns="http://www.w3.org/2000/svg" {self.size} font-family="sans-serif"'
        return "\n".join([f'<svg {how} font-size="13">', *self.parts, "</svg>\n"])
