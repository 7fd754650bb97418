"""Renders a conversation, and makes sure of its turns and that the template dropped nothing.

Most conversations are rendered once. A second, altered copy is rendered only to settle a doubt:
- If a message holds a marker such as "<|im_end|>", the copy has other characters in its place.
- If a message is not plainly where it should be, or its roles come in a new order, the copy has a
  tag at the end of each message. Each tag must then lie in its own turn, or between the right two.
"""

import re
from collections.abc import Callable
from typing import Any

from titanlite.data.chat_rows import Chat, Message, with_arguments_as
from titanlite.data.chat_sandbox import Template, Unusable
from titanlite.data.chat_turns import CANNOT_TELL, Layout, Turn

_MOST_PATTERNS = 4096  # of roles that are remembered, so that memory stays flat
_THINK_END = "</think>"
_USE_ANOTHER = "or set data.chat_template to a template that"


class Renderer:
    """Renders conversations with one template, under one set of options."""

    def __init__(
        self,
        template: Template,
        options: dict[str, Any],
        special: list[str],
        warn: Callable[[str], None],
    ) -> None:
        self.template, self.layout = template, Layout(template, options, special)
        self._marker = re.compile("|".join(map(re.escape, self.layout.markers)))
        self._checked: set[tuple[Any, ...]] = set()
        self._warn = warn

    def render(self, chat: Chat) -> tuple[str, list[Turn]]:
        """Return the conversation's text, and the place of each of the assistant's turns."""
        messages = [
            self._fitted(each, number) if "tool_calls" in each else each
            for number, each in enumerate(chat.messages, chat.first_number)
        ]
        variables = {**chat.options, **chat.extras, "messages": messages}
        text = searched = self.template.render(variables)
        if chat.options or chat.extras:
            self._check_variables(chat, text)
        said = joined_strings(variables)
        if self._marker.search(said):
            variables = self._without_markers(variables)
            messages, searched = variables["messages"], self.template.render(variables)
            self._check_same_places(text, searched)
        turns = self.layout.find(searched, messages)

        pattern = [
            (each["role"], not each.get("content"), len(each.get("tool_calls", ())))
            for each in messages
        ]
        key = (*pattern, *chat.extras)
        if not (self._plainly_in_place(searched, turns, messages) and key in self._checked):
            self._check_tags(variables, chat.first_number)
            if len(self._checked) < _MOST_PATTERNS:
                self._checked.add(key)
        if _THINK_END in said or any("reasoning_content" in each for each in messages):
            self._check_reasoning(searched, messages, chat.first_number)
        return text, turns

    def _fitted(self, message: Message, number: int) -> Message:
        """Return a message with tool calls in the form that the template takes."""
        if str not in self.layout.argument_types:  # it would encode the JSON text a second time
            message = with_arguments_as(dict, message, number)
        elif dict not in self.layout.argument_types:
            message = with_arguments_as(str, message, number)
        return {"content": ""} | message if self.layout.needs_content else message

    def _check_variables(self, chat: Chat, text: str) -> None:
        """Refuse tools, documents and options that the template makes no use of."""
        for name, value in (chat.options | chat.extras).items():
            is_used = name in self.template.variables or not value
            if name == "tools":  # some datasets describe them in the system message too
                first = chat.messages[0]
                system = first["content"] if first["role"] == "system" else ""
                written = text if is_used else system
                is_used = bool(written) and all(each in written for each in _names(value))
            if not is_used:
                column = name if name in chat.extras else "chat_template_kwargs"
                raise Unusable(
                    f'The chat template leaves out {name}, which the "{column}" column gives. '
                    f"Remove that, {_USE_ANOTHER} uses it."
                )

    def _without_markers(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._marker.sub(lambda match: re.sub(r'[^\s"\\]', "_", match[0]), value)
        if isinstance(value, dict):
            # A key that held a marker would show as one turn too many, and be refused. A role
            # stays, because its bare name may be the header.
            changed = {key: self._without_markers(each) for key, each in value.items()}
            return changed | {"role": value["role"]} if "role" in value else changed
        return list(map(self._without_markers, value)) if isinstance(value, list) else value

    def _check_same_places(self, text: str, searched: str) -> None:
        if self._without_markers(text) != self._without_markers(searched):
            raise Unusable(
                f"A message holds {' or '.join(self.layout.markers)}, which the chat template "
                "acts on, so the turns cannot be found for certain. Remove that from the message."
            )

    def _plainly_in_place(self, text: str, turns: list[Turn], messages: list[Message]) -> bool:
        for message, (start, stop) in zip(messages, _places(text, turns, messages), strict=True):
            content = message.get("content", "").rpartition(_THINK_END)[2].strip()
            if message["role"] == "system":
                start, stop = 0, len(text)
            if text.find(content, start, stop) < 0:
                return False
        return True

    def _check_tags(self, variables: dict[str, Any], first_number: int) -> None:
        messages, tags = [], []
        for index, message in enumerate(variables["messages"]):
            tagged, own = _tagged(message, index)
            messages.append(tagged)
            tags += [(index, *each) for each in own]
        text = self.template.render(variables | {"messages": messages})
        for index, tag, what in tags:
            if tag not in text:
                raise Unusable(
                    f"The chat template leaves out {what} of message {index + first_number}, whose "
                    f"role is {messages[index]['role']}. Remove that, {_USE_ANOTHER} writes it."
                )
        turns = self.layout.find(text, messages)
        places = _places(text, turns, messages)
        for index, tag, _ in tags:
            if messages[index]["role"] == "system":  # a template may move it into a later question
                is_in_place = not any(text.find(tag, *turn) >= 0 for turn in turns)
            else:
                is_in_place = text.find(tag, *places[index]) >= 0
            if not is_in_place:
                raise Unusable(
                    f"The chat template writes message {index + first_number} outside its own "
                    f"turn, {CANNOT_TELL}"
                )

    def _check_reasoning(self, text: str, messages: list[Message], first_number: int) -> None:
        """Refuse reasoning that the template never writes. It may drop that of earlier turns."""
        for number, message in enumerate(messages, first_number):
            if message["role"] != "assistant":
                continue
            if reasoning := message.get("reasoning_content", "").strip():
                can_show = self.layout.shows_reasoning
            elif _THINK_END in (content := message.get("content", "")):
                reasoning = content.partition(_THINK_END)[0].rpartition("<think>")[2].strip()
                can_show = self.layout.shows_think_block
            if reasoning and not can_show:
                raise Unusable(
                    f"The chat template leaves out the reasoning of message {number}. Remove "
                    f"that, {_USE_ANOTHER} writes it."
                )
            if reasoning and reasoning not in text:
                self._warn(
                    "The chat template leaves out the reasoning of earlier turns, so that is not "
                    "trained on. To train on it, also give each conversation up to that turn."
                )


def _places(text: str, turns: list[Turn], messages: list[Message]) -> list[tuple[int, int]]:
    """Return where each message belongs: in its own turn, or in the gap between two turns."""
    edges = [0, *(edge for turn in turns for edge in turn), len(text)]
    places, gap = [], 0
    for message in messages:
        if message["role"] == "assistant":
            places.append((edges[gap + 1], edges[gap + 2]))
            gap += 2
        else:
            places.append((edges[gap], edges[gap + 1]))
    return places


def _tagged(message: Message, index: int) -> tuple[Message, list[tuple[str, str]]]:
    """Return the message with a tag after its content and each call's name, and the tags."""
    message, tags = dict(message), []
    if message.get("content", "").strip():
        tags.append((f"qzv{index}z", "the content"))
        message["content"] += tags[-1][0]
    if calls := message.get("tool_calls"):
        message["tool_calls"] = []
        for number, call in enumerate(calls):
            tags.append((f"qzv{index}c{number}z", "a tool call"))
            function = call["function"] | {"name": call["function"]["name"] + tags[-1][0]}
            message["tool_calls"].append(call | {"function": function})
    return message, tags


def joined_strings(value: dict[str, Any]) -> str:
    """Return every string within a nested dict, in one text that can be searched."""
    return "\0".join(_strings(value, []))


def _strings(value: Any, found: list[str]) -> list[str]:
    """Add every text within a dict or a list to `found`."""
    for each in value.values() if isinstance(value, dict) else value:
        if isinstance(each, str):
            found.append(each)
        elif isinstance(each, (dict, list)):
            _strings(each, found)
    return found


def _names(tools: list[dict[str, Any]]) -> list[str]:
    inner = (each["function"] if isinstance(each.get("function"), dict) else each for each in tools)
    # A template may escape other characters than these.
    return [re.split(r"[^\w.-]", str(each.get("name", "")), flags=re.ASCII)[0] for each in inner]
