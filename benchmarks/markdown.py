"""This module prints Markdown tables, a row at a time, so that a long run shows its progress."""


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*titles: str) -> None:
    """Begin a table. Every column but the first holds numbers."""
    print_row(*titles)
    print("|---|" + "--:|" * (len(titles) - 1))
