"""Markdown tables, and the generated parts of a page."""

import re
from pathlib import Path


def table(header: list[str], rows: list[list[str]], text_columns: int) -> str:
    rule = ["---" if i < text_columns else "--:" for i in range(len(header))]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])


def fill(page: Path, text: str, part: str = "") -> None:
    opening = f"<!-- generated {part}".rstrip()
    pattern = re.compile(rf"(?<={opening} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    page.write_text(pattern.sub(lambda _: f"\n{text}\n\n", page.read_text(), count=1))
