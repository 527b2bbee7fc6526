"""What the views share: tables, and the text in their cells."""

import click

from .text import printable


def columns(table: list[list[str]]) -> str:
    """Aligns a table in columns. Importing rich's Table would more than double `status`'s time."""
    lengths = [[len(click.unstyle(cell)) for cell in line] for line in table]
    widths = [max(line[i] for line in lengths if i < len(line)) for i in range(len(table[0]))]
    return "\n".join(
        "  ".join(
            cell + " " * (w - n) for cell, n, w in zip(line, ns, widths, strict=False)
        ).rstrip()
        for line, ns in zip(table, lengths, strict=True)
    )


def cell(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def when(at: str) -> str:
    return at[:19].replace("T", " ") + "Z"


def waited_for(waiting_for: str) -> str:
    kind, _, name = waiting_for.partition(":")
    return f"the {kind} {name!r}" if name else f"its {kind}"
