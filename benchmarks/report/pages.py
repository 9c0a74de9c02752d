"""Markdown tables, and the generated parts of a page."""

import re
from pathlib import Path


def table(header: list[str], rows: list[list[str]], text_columns: int) -> str:
    rule = ["---" if i < text_columns else "--:" for i in range(len(header))]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])


def _pattern(part: str) -> re.Pattern[str]:
    return re.compile(rf"(?<=<!-- generated {part} -->\n).*?(?=<!-- end -->)", re.DOTALL)


def section_of(page: Path, part: str) -> str:
    return str(_pattern(part).findall(page.read_text())[0]).strip()


def fill(page: Path, text: str, part: str) -> None:
    page.write_text(_pattern(part).sub(lambda _: f"\n{text}\n\n", page.read_text(), count=1))


def replace_rows(page: Path, rows: list[list[str]], part: str) -> None:
    """In a table of the page, by their first cells. The other rows stay."""
    lines = {line.split(" | ")[0]: line for line in section_of(page, part).splitlines()}
    lines |= {f"| {row[0]}": f"| {' | '.join(row)} |" for row in rows}
    fill(page, "\n".join(lines.values()), part)
