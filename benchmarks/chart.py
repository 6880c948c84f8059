"""Draws docs/speed.svg from the warm rows of the table on averaging in docs/benchmarks.md."""

import re
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"
SERIES = [("tensorkeep", "#1a7f5a"), ("plain I/O", "#8c96a3"), ("the framework's script", "#d08a3c")]
LEFT, TOP, BAR, GROUP, WIDTH = 170, 62, 15, 60, 480


def label(x: float, y: float, words: str, more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {more}>{words}</text>'


def seconds_in(line: str) -> list[float]:
    times = re.findall(r"([\d.]+) (m?s)\b", line)
    return [float(number) / (1000 if unit == "ms" else 1) for number, unit in times]


def main() -> None:
    table = (DOCS / "benchmarks.md").read_text().split("## Averaging")[1].split("\n## ")[0]
    rows = [(line.split("|")[1].strip(), seconds_in(line)) for line in table.splitlines() if "| warm |" in line]
    longest = max(seconds for _, times in rows for seconds in times)
    parts = [label(16, 24, "Averaging five GPT-2-sized checkpoints, in seconds", 'font-weight="bold" font-size="15"')]
    for series, (name, colour) in enumerate(SERIES):
        parts += [f'<rect x="{LEFT + 110 * series}" y="36" width="12" height="12" fill="{colour}"/>']
        parts += [label(LEFT + 110 * series + 17, 47, name)]
        for group, (_, times) in enumerate(rows):
            y, length = TOP + GROUP * group + BAR * series, WIDTH * times[series] / longest
            parts += [f'<rect x="{LEFT}" y="{y}" width="{length:.0f}" height="{BAR - 2}" fill="{colour}"/>']
            parts += [label(LEFT + length + 6, y + 11, f"{times[series]:.2f}")]
    parts += [label(LEFT - 10, TOP + GROUP * i + 26, name, 'text-anchor="end"') for i, (name, _) in enumerate(rows)]
    size = f'width="{LEFT + WIDTH + 60}" height="{TOP + GROUP * len(rows)}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#222">'
    (DOCS / "speed.svg").write_text("\n".join([start, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"]))


if __name__ == "__main__":
    main()
