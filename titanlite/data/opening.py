"""Makes one source ready to be read: it tokenizes text, checks token files, or sets up a stream."""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from titanlite.config import Config
from titanlite.config.data import Source
from titanlite.data import sources
from titanlite.data.cache import Cache
from titanlite.data.files import BadData
from titanlite.data.folder import read_folder
from titanlite.data.order import digest
from titanlite.data.selection import Selection
from titanlite.data.shards import Checker, Counts
from titanlite.data.stream import Stream
from titanlite.data.tokenizer import Tokenizer
from titanlite.data.tokenizing import tokenize
from titanlite.data.tokens import Tokens
from titanlite.errors import ConfigError
from titanlite.log import logger
from titanlite.redaction import redact


@dataclass(frozen=True)
class OpenedSource:
    """A source that is ready to be read."""

    name: str
    weight: float
    selection: Selection
    content: Tokens | Stream
    separator: int | None
    """The id that ends a document, if one is known."""
    tokenizer: str | None = None
    """The fingerprint of the tokenizer that made its ids. That of token files is not known."""
    counts: Counts | None = None
    sample: object = None
    """What Tokens.sample gave for token files."""

    @property
    def ids_digest(self) -> str:
        """Return a digest that is the same for the same ids, however and wherever they are kept."""
        if self.sample and isinstance(self.content, Tokens):
            return self.content.digest_of(self.sample)
        return self.content.fingerprint

    def fill(self, start: int, row: np.ndarray, ends: np.ndarray | None) -> None:
        """Read a row from token `start` on, and set `ends` at each document's last token.

        A stream's row has been read already, by its lane.
        """
        if isinstance(self.content, Tokens):
            self.content.read(start, row)
            if ends is not None:
                self.content.mark_ends(start, ends)
        if ends is not None and self.separator is not None:
            ends |= row == self.separator

    def side(self, fraction: float, held_out: bool) -> "OpenedSource":
        """Return what validation.fraction holds out, or the rest.

        Files hold out their end. A stream has no known end, and chooses by a hash of the text.
        """
        content = self.content
        if isinstance(content, Stream):
            content = dataclasses.replace(content, fraction=fraction, held_out=held_out)
        else:
            cut = len(content) - math.floor(len(content) * fraction + 0.5)
            content = Tokens(content.shards, *((cut, None) if held_out else (0, cut)))
        return dataclasses.replace(self, content=content)


def open_source(
    source: Source, default_split: str, config: Config, tokenizer: Tokenizer, vocab_size: int
) -> OpenedSource:
    cache, masking = Cache(config.data.cache_folder), config.model.document_masking
    checker = Checker(cache, vocab_size, config.data.token_dtype, needs_ends=masking)
    try:
        selection = sources.files_of(source, default_split, config)
        if selection.holds in ("token files", "id rows"):
            return _open_ids(source, selection, checker, config.data.separator_id)
        if tokenizer.vocab_size > vocab_size:
            raise ConfigError(
                f'The tokenizer "{config.model.tokenizer}" has {tokenizer.vocab_size:,} ids, and '
                f"the model's vocabulary only {vocab_size:,}. Set model.vocab_size to at least "
                f"{tokenizer.vocab_size}."
            )
        return _open_text(source, selection, checker, tokenizer)
    except BadData as error:
        raise ConfigError(str(error)) from None


def _open_ids(
    source: Source, selection: Selection, checker: Checker, separator: int | None
) -> OpenedSource:
    name = redact(source.path)
    shards = checker.shards(name, selection.files, selection.column or None)
    unmarked = [shard.file.name for shard in shards if not shard.knows_documents]
    if checker.needs_ends and separator is None and unmarked:
        raise ConfigError(
            f"model.document_masking needs to know where documents end, and {unmarked[0]} has no "
            "index or rows that tell. Set data.separator_id to the id that ends each document."
        )
    types = {np.dtype(shard.header.dtype).name for shard in shards if not selection.column}
    if checker.token_dtype and (others := types - {checker.token_dtype}):
        logger.warning(
            '%s is read as %s, as its header or index says. data.token_dtype = "%s" is only for '
            "files that have neither.",
            *(name, min(others), checker.token_dtype),
        )
    documents = [shard.header.documents for shard in shards]
    blank = sum(shard.header.blank for shard in shards)
    counts = None if None in documents else Counts(sum(filter(None, documents)), blank)
    tokens = Tokens(shards)
    key = digest("sample", tokens.fingerprint, [file.stamp for file in selection.files])
    sample = checker.cache.once(key, tokens.sample)
    return OpenedSource(name, source.weight, selection, tokens, separator, None, counts, sample)


def _open_text(
    source: Source, selection: Selection, checker: Checker, tokenizer: Tokenizer
) -> OpenedSource:
    name, files, column = redact(source.path), selection.files, selection.column
    content: Tokens | Stream
    if sources.is_streamed(source):
        content, counts = Stream(name, files, column, tokenizer), None
    else:
        if selection.listing:
            shards, counts, tokenizer = read_folder(name, selection.listing, tokenizer, checker)
        else:
            shards, counts = tokenize(name, files, column, tokenizer, checker.cache)
        if not counts.documents:
            raise ConfigError(
                f"{name} has no text: it is empty, or every row is blank. Check the path and "
                "text_column."
            )
        content = Tokens(shards)
    return OpenedSource(
        name, source.weight, selection, content, tokenizer.eos_id, tokenizer.fingerprint, counts
    )
