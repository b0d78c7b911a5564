"""Times as dots on a logarithmic scale, in SVG."""

import math

from benchmarks.measure import ms

_LEFT, _PANEL, _GAP, _TOP, _ROW = 140, 300, 50, 44, 26
_TICKS = {-6: "1 µs", -3: "1 ms", 0: "1 s"}


def draw(rows, panels, caption, ours):
    """`rows` maps a label to its figures, and `panels` a figure to its title."""
    width, bottom = _LEFT + len(panels) * (_PANEL + _GAP), _TOP + len(rows) * _ROW
    parts = [f'<rect width="{width}" height="{bottom + 30}" fill="#fff"/>']

    def text(x, y, words, style=""):
        parts.append(f'<text x="{x:.0f}" y="{y:.0f}" {style}>{words}</text>')

    for column, (key, title) in enumerate(panels.items()):
        left = _LEFT + column * (_PANEL + _GAP)
        text(left, 24, f"{title}, {caption}", 'font-weight="bold"')
        for power, label in _TICKS.items():
            x = left + _PANEL * (power + 6) / 7
            parts.append(f'<path d="M{x:.0f} {_TOP - 6}V{bottom}" stroke="#e4e4e4"/>')
            text(x, bottom + 16, label, 'text-anchor="middle" fill="#666"')
        for number, (label, figures) in enumerate(rows.items()):
            y, colour = _TOP + number * _ROW + 12, "#0b62c4" if label in ours else "#777"
            if not column:
                text(_LEFT - 12, y + 4, label, 'text-anchor="end"')
            if math.isfinite(figures[key]):
                x = left + _PANEL * (math.log10(figures[key]) + 6) / 7
                parts.append(f'<circle cx="{x:.0f}" cy="{y}" r="5" fill="{colour}"/>')
                text(x + 10, y + 4, ms(figures[key]))
    size = f'width="{width}" height="{bottom + 30}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])
