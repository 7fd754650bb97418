"""This module prints Markdown tables, a row at a time, so that a long run shows its progress."""


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*titles: str, text_columns: int = 1) -> None:
    """Begin a table. The columns after the first `text_columns` hold numbers."""
    print_row(*titles)
    print("|" + "---|" * text_columns + "--:|" * (len(titles) - text_columns))
