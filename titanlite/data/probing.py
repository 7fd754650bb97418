"""Tells by their first values whether a source's files hold text, token ids or conversations.

Text comes first: conversations are read if there is no text, or if text_column names their column.
What is found out about a file is cached.
"""

from titanlite.config.data import Data
from titanlite.data import conversation_rows, formats, id_rows
from titanlite.data.cache import Cache
from titanlite.data.chat import COLUMNS
from titanlite.data.conversation_rows import USUAL, is_conversation
from titanlite.data.files import File
from titanlite.data.order import digest
from titanlite.data.records import MissingColumn, spellings
from titanlite.errors import ConfigError

ID_COLUMN = "input_ids"
_DEFAULT_COLUMN = Data().text_column


def id_column(files: list[File], column: str, cache: Cache) -> str | None:
    """Return the column of token ids in some files of rows, if that is what they hold."""
    if any(file.kind not in id_rows.MOST_DECODED for file in files):
        return None
    probes = (probe(file, column, cache) for file in files)
    holds, found = next((each for each in probes if each[0] != "nothing"), ("text", column))
    return found if holds == "id rows" else None


def conversation_column(files: list[File], column: str, cache: Cache) -> str | None:
    """Return the column of conversations in some files of rows, if that is what they hold."""
    found = None
    for file in _tables(files):
        holds = probe(file, column, cache)[0]
        # An empty list passes for ids, and a conversation as JSON for text.
        unsure = holds in ("other", "id rows") or spellings(column, COLUMNS)
        if unsure and _first(file, column, cache) == "conversation":
            return column
        if holds in ("text", "id rows"):
            return None
        usual = _first(file, USUAL, cache) if column == _DEFAULT_COLUMN else "absent"
        if holds == "other":
            return found if usual == "absent" else USUAL
        if usual not in ("absent", "nothing"):
            found = USUAL  # unless a later file has text
    return found


def only_counts_conversations(file: File, column: str, cache: Cache) -> bool:
    """Tell whether a file has a number where the conversations would be, as statistics do."""
    return _first(file, USUAL if column == _DEFAULT_COLUMN else column, cache) == "number"


def also_has_conversations(files: list[File], cache: Cache, *, has_blanks: bool) -> bool:
    """Tell whether a source of text or ids has conversations too.

    Its first rows tell. If it has blank rows, those may be conversations that were appended to the
    text, so the search goes on through the first file and the last.
    """
    tables = _tables(files)
    chosen, rows = (tables[:1] + tables[-1:], None) if has_blanks else (tables[:1], 100)
    try:
        found = (_first(file, USUAL, cache, rows, search=has_blanks) for file in chosen)
        return "conversation" in found
    except ConfigError:  # if it is a fault in what is read, reading will report it
        return False


def probe(file: File, column: str, cache: Cache) -> list[str]:
    """Tell by its first value whether a file holds "text", "id rows", "nothing" or "other"."""

    def look() -> list[str]:
        for name in (column, ID_COLUMN) if column == _DEFAULT_COLUMN else (column,):
            try:
                value = formats.first_value(file, name)
            except MissingColumn:
                continue
            if isinstance(value, list) and all(type(each) is int for each in value):
                return ["id rows", name]
            return ["nothing" if value is None else "text" if type(value) is str else "other", name]
        return ["other", column]

    return cache.once(digest("probe", file.stamp, column), look)


def _first(
    file: File, column: str, cache: Cache, rows: int | None = None, *, search: bool = False
) -> str:
    """Tell how a column begins: "absent", "nothing", "conversation", "number" or "other"."""

    def look() -> str:
        try:
            value = conversation_rows.first_value(file, column, rows, search=search)
        except MissingColumn:
            return "absent"
        if value is None:
            return "nothing"
        if isinstance(value, int | float):
            return "number"
        return "conversation" if is_conversation(value, column) else "other"

    return cache.once(digest("first conversation", file.stamp, column, rows, search), look)


def _tables(files: list[File]) -> list[File]:
    return [file for file in files if formats.kind(file) in formats.ROW_READERS.keys() - {".txt"}]
