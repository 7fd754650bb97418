"""Turns conversations into token ids, with a mask of the tokens that carry loss.

The ids are those of transformers' `apply_chat_template`. The mask covers each of the assistant's
turns and the marker that ends it. A row passes through these modules:
- chat_rows.py checks it, and gives its messages one form.
- chat_template.py finds the template, and chat_sandbox.py renders it.
- chat_turns.py finds the turns in the text, and chat_checks.py makes sure of them.
- chat_tokens.py encodes the text, and finds the turns' tokens.
"""

import contextlib
import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from titanlite.data.chat_checks import Renderer, joined_strings
from titanlite.data.chat_rows import COLUMNS, EXTRA_COLUMNS, Message, read_chat
from titanlite.data.chat_sandbox import Template, Unusable
from titanlite.data.chat_template import DEFAULT, TOOL_USE, Templates, find_templates
from titanlite.data.chat_tokens import Conversation, TurnTokenizer
from titanlite.data.chat_turns import SAMPLE_TOOLS, Layout, Turn
from titanlite.data.order import digest
from titanlite.data.tokenizer import Tokenizer
from titanlite.errors import ConfigError
from titanlite.log import logger

__all__ = [
    "COLUMNS",
    "EXTRA_COLUMNS",
    "BadConversation",
    "ChatEncoder",
    "Conversation",
    "load_chat",
]

RULES = 1  # Raise this when a row may get other ids or another mask. It renews the cache.


class BadConversation(ConfigError):
    """A row cannot be trained on. `index` is its place in the batch, and `reason` says why."""

    def __init__(self, index: int, reason: str) -> None:
        super().__init__(reason)
        self.index, self.reason = index, reason

    def __reduce__(self) -> tuple[Any, ...]:
        return BadConversation, (self.index, self.reason)


class ChatEncoder:
    """Encodes conversations with one tokenizer and its templates, which `what` names."""

    def __init__(self, tokenizer: Tokenizer, templates: Templates, what: str) -> None:
        self.tokenizer, self.templates, self.what = tokenizer, templates, what
        used = {name: templates[name] for name in (DEFAULT, TOOL_USE) if name in templates}
        self.template = digest(used)
        """A name for the templates alone. Stored things hold it, so it must not change."""
        self._tokens = TurnTokenizer(tokenizer)
        self._compiled = {
            name: Template(text, what, self._tokens.named) for name, text in used.items()
        }
        read = {name for each in self._compiled.values() for name in each.variables}
        named = sorted(each for each in self._tokens.named.items() if each[0] in read)
        self.fingerprint = digest("chat", RULES, tokenizer.fingerprint, self.template, named)
        """A name for the ids and masks that this gives."""
        self._renderer = functools.lru_cache(256)(self._new_renderer)
        self._warn_once = functools.cache(logger.warning)

    def __reduce__(self) -> tuple[Any, ...]:
        return ChatEncoder, (self.tokenizer, self.templates, self.what)

    def encode_batch(self, rows: Sequence[Mapping[str, Any]]) -> list[Conversation]:
        """Encode a dataset's rows on all cores."""
        rendered = []
        for index, row in enumerate(rows):
            try:
                rendered.append(self._render(row))
            except Unusable as error:
                raise BadConversation(index, str(error)) from None
            except RecursionError:
                raise BadConversation(index, "It is nested too deeply. Remove it.") from None
        return self._tokens.encode_batch(rendered)

    def prompt_ids(self, messages: list[Message]) -> list[int]:
        """Return the ids after which a model writes the assistant's answer to the messages."""
        variables: dict[str, Any] = {
            "add_generation_prompt": True,
            "strftime_now": datetime.now().strftime,
        }
        try:
            text = self._compiled[DEFAULT].render({"messages": messages, **variables})
        except Unusable as error:
            raise ConfigError(f"The prompt cannot be used. {error}") from None
        with contextlib.suppress(ConfigError):  # a template that cannot be trained with can prompt
            text += self.missing_prompt
        return self._tokens.encode(text)

    @property
    def missing_prompt(self) -> str:
        """The assistant's header, if the template leaves it out of its generation prompt."""
        return self._layout().missing_prompt

    def stops(self) -> tuple[list[int], list[str]]:
        """Return the markers that end a turn: the ids of those that are one token, and the rest."""
        ends = list(self._layout().ends)
        with contextlib.suppress(Unusable):  # a conversation with tools is then refused too
            ends += self._renderer(True, "{}").layout.ends
        ids = {each: self._tokens.added.get(each) for each in ends}
        texts = [text for text, each in ids.items() if each is None]
        return [each for each in ids.values() if each is not None], texts

    def ordinary_stops(self) -> list[str]:
        """Return the tokens that end a turn, but that the tokenizer does not mark as special."""
        ordinary = self._tokens.added.keys() - self._tokens.special
        return [each for each in self._layout().ends if each in ordinary]

    def unstable_header(self) -> str | None:
        """Return a header whose last spaces are other tokens in a prompt than before an answer."""
        for header in sorted(self._layout().headers):
            ids, answered = self._tokens.encode(header), self._tokens.encode(f"{header}The")
            if header[-1].isspace() and answered[: len(ids)] != ids:
                return header
        return None

    def _layout(self) -> Layout:
        try:
            return self._renderer(False, "{}").layout
        except Unusable as error:
            raise ConfigError(f"{self.what} cannot be used. {error}") from None

    def _render(self, row: Mapping[str, Any]) -> tuple[str, list[Turn]]:
        chat = read_chat(row)
        said = joined_strings(chat._asdict()) if self._tokens.sanitizes else ""
        if said and (token := next((x for x in self._tokens.special if x in said), None)):
            raise Unusable(
                f"It holds {token}, and the tokenizer's sanitize_control_tokens is not "
                "implemented. Remove the text, or that setting."
            )
        options = json.dumps(chat.options, default=str) if chat.options else "{}"
        text, turns = self._renderer("tools" in chat.extras, options).render(chat)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise Unusable(
                f"It holds {text[error.start]!a}, which is half of a character. Remove that."
            ) from None
        return text, [turn for turn, trained in zip(turns, chat.trained, strict=True) if trained]

    def _new_renderer(self, has_tools: bool, options: str) -> Renderer:
        name = TOOL_USE if has_tools and TOOL_USE in self._compiled else DEFAULT
        variables = json.loads(options) | ({"tools": SAMPLE_TOOLS} if has_tools else {})
        return Renderer(self._compiled[name], variables, self._tokens.special, self._warn_once)


def load_chat(tokenizer: Tokenizer, chat_template: str | None) -> ChatEncoder:
    """Return the encoder for data.chat_template, or for the tokenizer's own if that is unset."""
    chat = ChatEncoder(tokenizer, *find_templates(tokenizer, chat_template))
    chat.stops()  # a template that no conversation could use is refused now, and not for a row
    return chat
