"""Finds the assistant's turns in the text that a chat template wrote.

Few templates mark those turns, and rendering ever longer beginnings of a conversation fails with
any template that rewrites earlier turns. So a few sample conversations are rendered once, to learn
the header that opens a turn and the marker that ends it. A real conversation is then rendered once,
and searched for the two. chat_checks.py makes sure that each message lies where it should.
"""

import contextlib
import re
from typing import Any, NamedTuple

from titanlite.data.chat_rows import Message
from titanlite.data.chat_sandbox import Template, Unusable

CANNOT_TELL = "so the turns cannot be found for certain. Use another template."

# The samples' texts, which no template has, and which none would trim, escape or split.
_QUESTION, _ANSWER, _NEXT, _LAST, _RESULT, _THOUGHT, _VALUE = (f"{n}qzv{n}" for n in range(1, 8))
_CALL_ID = "0008qzv80"  # Mistral's templates insist on nine characters
_SAMPLE_TEXT = re.compile(rf"{_CALL_ID}|\dqzv\d")
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
SAMPLE_TOOLS = [
    {"type": "function", "function": {"name": "f", "description": "f", "parameters": _PARAMETERS}}
]


class Turn(NamedTuple):
    """The place of one of the assistant's turns, from after its header to after its end marker."""

    start: int
    stop: int


class Layout:
    """What a template writes around the assistant's turns, given the variables in `options`."""

    headers: set[str]
    ends: list[str]
    """The markers that end a turn. The first is that of a conversation's last answer."""
    missing_prompt = ""
    """The header, if the template leaves it out of its generation prompt."""
    needs_content = False
    """Whether the template fails on a tool call that has no content."""
    argument_types: tuple[type, ...] = ()
    """How it takes a call's arguments: as JSON text that it writes as it is, as a dict, or both."""

    def __init__(self, template: Template, options: dict[str, Any], special: list[str]) -> None:
        self._template, self._options, self._special = template, options, special
        self._opening: list[Message] = []
        if not self._try([_user(_QUESTION), _assistant(_ANSWER)]):
            self._opening = [{"role": "system", "content": "x"}]  # some templates insist on one
        self.headers, self._joins_answers = set(), False
        self._learn_from_two_exchanges()
        for learn in (self._learn_from_tool_call, self._learn_from_two_answers):
            with contextlib.suppress(Unusable):  # a real conversation of that kind is refused too
                learn()
        field = _assistant(_ANSWER) | dict.fromkeys(["reasoning_content", "thinking"], _THOUGHT)
        inline = _assistant(f"<think>\n{_THOUGHT}\n</think>\n\n{_ANSWER}")
        self.shows_reasoning = _THOUGHT in self._try([_user(_QUESTION), field])
        self.shows_think_block = _THOUGHT in self._try([_user(_QUESTION), inline])

        headers = map(re.escape, sorted(self.headers, key=len, reverse=True))
        # If an answer ends in "#" and the marker is "###", the marker is the last three.
        ends = (f"{re.escape(e[0])}(?!{re.escape(e)}){re.escape(e[1:])}" for e in self.ends)
        self._pattern = re.compile("|".join([*headers, *ends]))
        self.markers = sorted({each.strip() for each in [*self.headers, *self.ends]})
        """The texts that would be taken for a header or a turn's end, if a message had them."""

    def find(self, text: str, messages: list[Message]) -> list[Turn]:
        """Return a turn for each of the assistant's messages. No message may hold a marker."""
        places = [n for n, each in enumerate(messages) if each["role"] == "assistant"]
        turns: list[Turn] = []
        start = None
        for match in self._pattern.finditer(text):
            if match[0] in self.headers:
                start = match.end()  # one that no end follows, as a last "[/INST]", opens no turn
            elif start is not None:
                turns.append(Turn(start, match.end()))
                start = None
                if self._joins_answers and len(turns) < len(places):
                    follows = places[len(turns)] == places[len(turns) - 1] + 1
                    start = match.end() if follows else None
        if len(turns) != len(places):
            raise Unusable(
                f"The chat template writes {len(turns)} of the assistant's turns where the "
                f"conversation has {len(places)}, {CANNOT_TELL}"
            )
        return turns

    def _learn_from_two_exchanges(self) -> None:
        messages = [_user(_QUESTION), _assistant(_ANSWER), _user(_NEXT), _assistant(_LAST)]
        text = self._render(messages)
        if _SAMPLE_TEXT.findall(text) != [_QUESTION, _ANSWER, _NEXT, _LAST]:
            raise Unusable(
                f"The chat template does not write each message once and in order, {CANNOT_TELL}"
            )
        _, before_answer, after_answer, before_last, after_last = _SAMPLE_TEXT.split(text)
        self.ends = self._end_markers(after_answer, after_last, before_answer)
        written = _common(before_answer, before_last)
        if differs := written not in (before_answer, before_last):
            written = re.sub(r"[<\[][^\s<>\[\]]*\Z", "", written)  # the "<" of two different tags
        self.missing_prompt = self._learn_header(messages[:3], written)
        # What differs must lie in the answers, as a think block does, and not in their headers.
        prompts = {self._after(messages[:count], add_generation_prompt=True) for count in (1, 3)}
        if differs and (self.missing_prompt or len(prompts) > 1):
            raise Unusable(f"The chat template gives each turn another header, {CANNOT_TELL}")

    def _end_markers(self, between: str, last: str, after_user: str) -> list[str]:
        """Return what ends a turn, from the texts after an earlier answer and after the last."""
        closes_question = self._special_tokens(after_user)[:1]
        if both := self._special_tokens(_common(between, last)):
            # Another special token may close the answer before the one that closes every turn.
            is_last = closes_question == both[-1:] and last.rstrip().endswith(both[-1])
            return both[-1:] if is_last else both[:1]
        final = self._special_tokens(last)[:1]
        # Plain text may end a turn, and an EOS may follow it at the end of the conversation.
        plain = (last.partition(final[0])[0] if final else last).strip()
        if plain and between.strip().startswith(plain):
            return [plain]
        # An earlier turn may end as the user's do, and the last in a token of its own.
        earlier = self._special_tokens(between)[:1]
        if final and earlier and earlier == closes_question:
            return final + earlier
        raise Unusable(
            "The chat template does not end each of the assistant's turns with a marker, so a "
            "model could not learn where to stop. Add one, such as {{ eos_token }}."
        )

    def _learn_header(self, messages: list[Message], written: str) -> str:
        """Learn the header that follows the messages, and return what a prompt lacks of it.

        `written` is the text between the last of them and an answer.
        """
        plain, prompt = self._after(messages), self._after(messages, add_generation_prompt=True)
        # Llama 2's prompt adds nothing, because the "[/INST]" after the question is the header.
        adds_header = bool(prompt[len(_common(plain, prompt)) :].strip())
        lacks_header = not adds_header and bool(written[len(prompt) :].strip())
        shared = written if lacks_header else _common(prompt, written)
        # What closes the message before is no part of the header.
        closed = [shared.rfind(each) + len(each) for each in self.ends if each in shared]
        if (adds_header or lacks_header) and shared.startswith(plain):
            closed.append(len(plain))
        header = shared[max(closed, default=0) :].lstrip()
        if not header or (prompt[len(shared) :].strip() and written[len(shared) :].strip()):
            raise Unusable(
                f"The chat template writes no header before an answer, or another one in its "
                f"generation prompt, {CANNOT_TELL}"
            )
        # A prompt may go on, as with "<think>". Where a turn has that too, it is not the model's.
        self.headers |= {header, header + prompt[len(shared) :]}
        return written[len(_common(prompt, written)) :] if lacks_header else ""

    def _learn_from_tool_call(self) -> None:
        """Learn how a call is given, what ends it, and what header follows the tool's result."""
        question, as_text = _user(_QUESTION), f'{{"x":"{_VALUE}"}}'
        blank = {"content": ""}
        if as_text in self._try([question, _call(as_text) | blank]):
            self.argument_types += (str,)
        if _VALUE in self._try([question, _call({"x": _VALUE}) | blank]):
            self.argument_types += (dict,)
        call = _call(as_text if str in self.argument_types else {"x": _VALUE})
        if _VALUE not in self._try([question, call]):
            self.needs_content, call = True, call | blank
        _, is_shown, after = self._render([question, call]).rpartition(_VALUE)
        result = {"role": "tool", "content": _RESULT, "name": "f", "tool_call_id": _CALL_ID}
        text = self._try([question, call, result, _assistant(_ANSWER)])
        before_result = text.partition(_RESULT)[0].rpartition(_VALUE)[2]
        if is_shown and not any(each in after + before_result for each in self.ends):
            # A call may end in a token of its own, as in Llama 3.1's <|eom_id|>.
            self.ends += [each for each in self._special if after.rstrip().endswith(each)]
        written = _SAMPLE_TEXT.split(text.rpartition(_ANSWER)[0])[-1]
        if _RESULT in text and not any(each in written for each in self.headers):
            self._learn_header([question, call, result], written)

    def _learn_from_two_answers(self) -> None:
        """Learn whether an answer that follows another has no header, as in "[INST]" templates."""
        text = self._render([_user(_QUESTION), _assistant(_ANSWER), _assistant(_LAST)])
        between = text.partition(_ANSWER)[2].rpartition(_LAST)[0]
        self._joins_answers = between.strip() in self.ends

    def _special_tokens(self, text: str) -> list[str]:
        """Return the special tokens that the text has, in the order in which they first occur."""
        found = [each for each in self._special if each in text]
        return sorted(found, key=lambda each: (text.index(each), -len(each)))

    def _render(self, messages: list[Message], **variables: Any) -> str:
        variables["messages"] = self._opening + messages
        return self._template.render(self._options | variables)

    def _after(self, messages: list[Message], **variables: Any) -> str:
        """Return what the template writes after the last message's text."""
        return _SAMPLE_TEXT.split(self._render(messages, **variables))[-1]

    def _try(self, messages: list[Message]) -> str:
        try:
            return self._render(messages)
        except Unusable:
            return ""


def _user(text: str) -> Message:
    return {"role": "user", "content": text}


def _assistant(text: str) -> Message:
    return {"role": "assistant", "content": text}


def _call(arguments: Any) -> Message:
    call = {"id": _CALL_ID, "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


def _common(first: str, second: str) -> str:
    """Return the text that both begin with."""
    differences = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return first[: next(differences, len(second))]
