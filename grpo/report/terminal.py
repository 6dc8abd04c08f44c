"""Terminal tables."""

from rich import box, get_console
from rich.table import Table
from rich.text import Text


def show_table(labels: list[str], rows: dict[str, list[str]], row_header: str = "") -> None:
    """Print one column per label, split over as many tables as the terminal's width requires."""
    console = get_console()
    cell_width = max(5, *(len(cell) for row in rows.values() for cell in row))
    column_count = max(1, (console.width - min(30, max(map(len, rows)))) // (cell_width + 3))
    for start in range(0, len(labels), column_count):
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        table.add_column(Text(row_header), overflow="fold")
        for label in labels[start : start + column_count]:
            table.add_column(Text(label), justify="right", overflow="fold")
        for title, cells in rows.items():
            table.add_row(*map(Text, [title, *cells[start : start + column_count]]))
        console.print("", table)
