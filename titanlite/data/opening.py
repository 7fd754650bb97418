"""Makes one source ready to be read: it tokenizes rows, checks token files, or sets up a stream."""

import contextlib
import dataclasses
import functools
import math
from dataclasses import dataclass

import numpy as np

from titanlite.config import Config
from titanlite.config.data import Source
from titanlite.data import sources
from titanlite.data.cache import Cache
from titanlite.data.chat import COLUMNS, ChatEncoder, load_chat
from titanlite.data.chat_template import find_templates
from titanlite.data.conversation_shards import tokenize_conversations
from titanlite.data.conversations import Conversations, Packed
from titanlite.data.files import BadData
from titanlite.data.folder import is_conversation_folder, read_conversation_folder, read_folder
from titanlite.data.order import digest
from titanlite.data.probing import also_has_conversations
from titanlite.data.records import spellings
from titanlite.data.selection import Selection
from titanlite.data.shards import Checker, Counts
from titanlite.data.stream import Stream
from titanlite.data.tokenizer import Tokenizer
from titanlite.data.tokenizing import tokenize
from titanlite.data.tokens import Tokens
from titanlite.errors import ConfigError
from titanlite.log import logger
from titanlite.redaction import redact
from titanlite.storage import is_url


@dataclass(frozen=True)
class OpenedSource:
    """A source that is ready to be read."""

    name: str
    weight: float
    selection: Selection
    content: Tokens | Stream | Conversations
    separator: int | None
    """The id that ends a document, if one is known."""
    tokenizer: str | None = None
    """The fingerprint of the tokenizer that made its ids. That of token files is not known."""
    counts: Counts | None = None
    sample: object = None
    """What Tokens.sample gave for token files."""
    chat: ChatEncoder | None = None
    """What rendered its conversations."""

    @property
    def ids_digest(self) -> str:
        """Return a digest that is the same for the same ids, however and wherever they are kept."""
        if self.sample and isinstance(self.content, Tokens):
            return self.content.digest_of(self.sample)
        return self.content.fingerprint

    def packed(self, config: Config) -> Packed | None:
        """Return the sequences that training reads, if it holds conversations."""
        if not isinstance(self.content, Conversations):
            return None
        return self.content.packed(config.training.seq_len, scatter=config.data.shuffle)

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

        Files hold out their last tokens, or their last whole conversations. A stream has no known
        end, and chooses by a hash of the text.
        """
        content = self.content
        if isinstance(content, Stream):
            content = dataclasses.replace(content, fraction=fraction, held_out=held_out)
        else:
            cut = len(content) - math.floor(len(content) * fraction + 0.5)
            span = (cut, None) if held_out else (0, cut)
            if isinstance(content, Conversations):
                content = content.between(*span)
            else:
                content = Tokens(content.shards, *span)
        return dataclasses.replace(self, content=content)


def open_source(
    source: Source, default_split: str, config: Config, tokenizer: Tokenizer, vocab_size: int
) -> OpenedSource:
    cache, masking = Cache(config.data.cache_folder), config.model.document_masking
    checker = Checker(cache, vocab_size, config.data.token_dtype, needs_ends=masking)
    try:
        selection = sources.files_of(source, default_split, config)
        told = _report_unread_conversations(source, selection, config, cache)
        if selection.holds in ("token files", "id rows"):
            return _open_ids(source, selection, checker, config.data.separator_id)
        if tokenizer.vocab_size > vocab_size:
            raise ConfigError(
                f'The tokenizer "{config.model.tokenizer}" has {tokenizer.vocab_size:,} ids, and '
                f"the model's vocabulary only {vocab_size:,}. Set model.vocab_size to at least "
                f"{tokenizer.vocab_size}."
            )
        if _holds_conversations(selection):
            return _open_conversations(source, selection, checker, tokenizer, config)
        opened = _open_text(source, selection, checker, tokenizer)
        if not told and opened.counts and opened.counts.blank:
            _report_unread_conversations(source, selection, config, cache, has_blanks=True)
        return opened
    except BadData as error:
        raise ConfigError(str(error)) from None


def finds_conversations(config: Config) -> bool:
    """Tell whether a job trains on conversations, as far as the files on this machine show.

    A job may be planned far from its data, so no store is asked, and a missing file is no fault.
    """
    try:
        named = sources.training_sources(config)
    except ConfigError:
        return False
    return any(_seems_conversations(source, "train", config) for source in named)


def validates_on_conversations(config: Config) -> bool:
    """Tell the same of the job's validation data, if that has files of its own."""
    try:
        named = list(sources.validation_sets(config).values())
        unnamed = sources.has_unnamed_validation(config) and sources.validation_source(config)
    except ConfigError:
        return False
    named += [unnamed] if unnamed else []
    return any(_seems_conversations(source, "validation", config) for source in named)


def _seems_conversations(source: Source, split: str, config: Config) -> bool:
    """Look at a source's files if they are here, and otherwise go by the config's keys."""
    if not is_url(source.path) and not sources.is_streamed(source):
        with contextlib.suppress(ConfigError, BadData):
            return _holds_conversations(sources.files_of(source, split, config))
    return bool(config.data.chat_template or spellings(str(source.text_column), COLUMNS))


def _holds_conversations(selection: Selection) -> bool:
    if selection.listing:
        return is_conversation_folder(selection.listing)
    return selection.holds == "conversations"


def _report_unread_conversations(
    source: Source, selection: Selection, config: Config, cache: Cache, *, has_blanks: bool = False
) -> bool:
    """Log that a source of text or ids has conversations too, and return whether it has."""
    is_other = selection.holds in ("text", "id rows")
    if not is_other or not also_has_conversations(selection.files, cache, has_blanks=has_blanks):
        return False
    own = (each.text_column for each in config.data.sources if each.path == source.path)
    chosen = "text_column" in config.data.model_fields_set or any(own)
    (logger.info if chosen else logger.warning)(
        '%s has conversations too, but its column "%s" is read, with a loss on every token. For '
        'the conversations, set data.text_column, or this source\'s text_column, to "messages" '
        'or "conversations".',
        *(redact(source.path), selection.column),
    )
    return True


def _open_conversations(
    source: Source, selection: Selection, checker: Checker, tokenizer: Tokenizer, config: Config
) -> OpenedSource:
    name, cache = redact(source.path), checker.cache
    setting = config.data.chat_template
    chat = _chat(tokenizer, setting, digest(find_templates(tokenizer, setting)))
    if selection.listing:
        shards, counts = read_conversation_folder(name, selection.listing, tokenizer, chat, cache)
    else:
        shards, counts = tokenize_conversations(
            name, selection.files, selection.column, chat, cache
        )
    content = Conversations(shards, cache, checker.vocab_size)
    return OpenedSource(
        name, source.weight, selection, content, None, tokenizer.fingerprint, counts, chat=chat
    )


@functools.lru_cache(1)
def _chat(tokenizer: Tokenizer, setting: str | None, content: str) -> ChatEncoder:
    """Load the encoder once for all sources. The templates' `content` is there to renew it."""
    return load_chat(tokenizer, setting)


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
