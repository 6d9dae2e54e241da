"""Draw `docs/speed.svg` from the README's table of ratios: `python -m benchmarks.chart`."""

import re
from html import escape
from pathlib import Path

ROOT = Path(__file__).parents[1]
_ROW = re.compile(r"^\| (.+?) \| (.+?) \| (([\d.]+)(?: to ([\d.]+))?×) \|$", re.MULTILINE)
_WIDTH, _LEFT, _RIGHT, _TOP, _LINE = 860, 440, 90, 56, 26


def draw(readme: str) -> str:
    rows = _ROW.findall(readme)
    scale = (_WIDTH - _LEFT - _RIGHT) / max(float(high or low) for *_, low, high in rows)
    bottom = _TOP + _LINE * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {bottom + 30}" '
        'font-family="sans-serif" font-size="13" fill="#1f2328">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="12" y="24" font-size="15" font-weight="bold">'
        "Outsize's speed as a multiple of its peer's, on 2 cores</text>",
        '<text x="12" y="42" fill="#59636e">Pale ends span workloads or runs.</text>',
    ]
    for number, (work, peer, ratio, low, high) in enumerate(rows):
        top, end = _TOP + _LINE * number, float(high or low) * scale
        colour = "#0969da" if float(low) >= 1 else "#bc4c00"
        bar = f'<rect x="{_LEFT}" y="{top}" height="18" fill="{colour}"'
        parts += [
            f'<text x="12" y="{top + 14}">{escape(work)}</text>',
            f'<text x="{_LEFT - 10}" y="{top + 14}" text-anchor="end" fill="#59636e">'
            f"{escape(peer)}</text>",
            f'{bar} width="{end:.1f}" opacity="0.3"/>',
            f'{bar} width="{float(low) * scale:.1f}"/>',
            f'<text x="{_LEFT + max(end, scale) + 6:.1f}" y="{top + 14}">{ratio}</text>',
        ]
    level = f"{_LEFT + scale:.1f}"
    parts += [
        f'<path d="M{level} {_TOP - 6}V{bottom}" stroke="#1f2328" stroke-dasharray="3"/>',
        f'<text x="{level}" y="{bottom + 16}" text-anchor="middle">the peer</text>',
        "</svg>\n",
    ]
    return "\n".join(parts)


if __name__ == "__main__":
    (ROOT / "docs/speed.svg").write_text(draw((ROOT / "README.md").read_text()))
