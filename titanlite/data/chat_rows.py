"""Checks a dataset's row, and puts its conversation into the form that chat templates expect.

That form is transformers': messages with a role and a content, and with tool calls as objects.
ShareGPT's and OpenAI's forms are read too.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from titanlite.data.chat_sandbox import Unusable
from titanlite.errors import show

COLUMNS = ("messages", "conversations")
EXTRA_COLUMNS = ("tools", "functions", "system", "documents", "chat_template_kwargs")

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "ipython"], "tool"),
}
_PLAIN = ("system", "user", "assistant", "tool")
_SHAREGPT_FIELDS = {"from": "role", "value": "content"}
_REASONING = ("reasoning_content", "thinking", "reasoning")
# Other trainers' names for whether a message carries loss, with the value that says it does.
_SWITCHES = {
    **dict.fromkeys(["weight", "train", "training", "loss", "loss_mask", "step_loss_mask"], 1),
    "masked": 0,
}
_PARTIAL_LOSS = ("train_detail", "training_detail", "loss_scale", "loss_weight")
_KNOWN = {"role", "content", "tool_calls", "function_call", *_SHAREGPT_FIELDS, *_REASONING}
_KNOWN |= {*_SWITCHES, *_PARTIAL_LOSS}


class Chat(NamedTuple):
    messages: list[Message]
    trained: list[bool]  # for each of the assistant's messages
    extras: dict[str, Any]  # the tools and documents
    options: dict[str, Any]  # the template's other variables, such as enable_thinking
    first_number: int  # the first message's number in the row: 0 if it is the "system" column


def read_chat(row: Mapping[str, Any]) -> Chat:
    """Return the row's conversation. The row itself is not changed."""
    listed = _parsed(row.get("messages") or row.get("conversations"), "The conversation")
    if not isinstance(listed, list) or not listed:
        raise Unusable(
            f"The conversation is {_brief(listed)}. Give a list of messages, each with a role and "
            "a content."
        )
    messages, trained = [], []
    for number, given in enumerate(listed, 1):
        try:
            message, carries_loss = _message(given)
        except Unusable as error:
            raise Unusable(f"Message {number} {error}") from None
        messages.append(message)
        if message["role"] == "assistant":
            trained.append(carries_loss)
    if not trained:
        raise Unusable("The conversation has no assistant turn to train on. Add one, or remove it.")
    if not any(trained):
        raise Unusable(
            "Every assistant turn is marked to carry no loss. Unmark one, or remove the "
            "conversation."
        )
    if len(row) == 1:
        return Chat(messages, trained, {}, {}, 1)
    system = _system_message(row.get("system"), messages[0])
    return Chat(system + messages, trained, _extras(row), _options(row), 1 - len(system))


def _message(given: Any) -> tuple[Message, bool]:
    """Return the message, and whether it carries loss if it is the assistant's."""
    if not isinstance(given, dict):
        raise Unusable(f"is {_brief(given)}. Give an object with a role and a content.")
    if len(given) == 2 and given.get("role") in _PLAIN and type(given.get("content")) is str:
        return given, True  # nearly every message is this plain
    fields = {
        key.lower() if key.lower() in _KNOWN else key: value
        for key, value in given.items()
        if value is not None
    }
    for theirs, ours in _SHAREGPT_FIELDS.items():
        if theirs in fields and ours not in fields:
            fields[ours] = fields.pop(theirs)
    name = str(fields.get("role")).strip().lower()
    if name not in _ROLES:
        fault = f"the role {_brief(fields['role'])}" if "role" in fields else "no role"
        raise Unusable(f"has {fault}. Use system, user, assistant or tool.")
    fields["role"] = _ROLES[name]
    if len(fields) == 2 and isinstance(fields.get("content"), str) and name != "function_call":
        return fields, True

    if name == "function_call" and "content" in fields:  # ShareGPT gives a call a role of its own
        fields["function_call"] = fields.pop("content")
    given_calls = [fields.pop(key, None) for key in ("tool_calls", "function_call")]
    if calls := _parsed(given_calls[0] or given_calls[1], "has a tool call that"):
        listed = calls if isinstance(calls, list) else [calls]
        fields["tool_calls"] = list(map(_call, listed))
    if reasoning := next(filter(None, (fields.get(key) for key in _REASONING)), None):
        # Templates read it under either name.
        fields["reasoning_content"] = fields["thinking"] = _text(reasoning, "reasoning")
    elif fields.get("reasoning_content", "") != "":
        del fields["reasoning_content"]  # an empty value of another type, such as []
    if (calls or reasoning) and fields["role"] != "assistant":
        raise Unusable(
            f"has {'tool calls' if calls else 'reasoning'} and the role {name}. Only the "
            "assistant's messages can."
        )
    if "content" in fields:
        fields["content"] = _text(fields["content"], "content")
    elif not calls:
        raise Unusable('has no content. Give its text as "content".')
    return fields, _carries_loss(fields)


def _text(value: Any, field: str) -> str:
    """Return a text, or the text of a list of parts."""
    if isinstance(value, str):
        return value
    if not isinstance(value, list) or not value:
        raise Unusable(f"has the {field} {_brief(value)}, which is not text. Give it as a string.")
    texts = []
    for part in value:
        is_text = isinstance(part, dict) and str(part.get("type") or "text").endswith("text")
        if not isinstance(text := part.get("text") if is_text else part, str):
            raise Unusable(
                f'has the part {_brief(part)} in its {field}. Only parts of the type "text" can '
                "be trained on."
            )
        texts.append(text)
    return "".join(texts)


def _call(given: Any) -> dict[str, Any]:
    """Return a tool call in transformers' form. Its arguments stay text, if they are."""
    call = given if isinstance(given, dict) else {}
    if call.get("function") is None:
        own = {key: call[key] for key in ("name", "arguments") if key in call}
        call = {"type": "function", **call, "function": own}
    function = call["function"]
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Unusable(
            f'has the tool call {_brief(given)}. Give {{"function": {{"name": ..., "arguments": '
            "...}}."
        )
    if function.get("arguments") in (None, ""):
        if "parameters" in call or "parameters" in function or "args" in call:
            raise Unusable('has a tool call whose arguments are not under the key "arguments".')
        function = function | {"arguments": {}}
    return {key: value for key, value in call.items() if value is not None} | {"function": function}


def with_arguments_as(kind: type, message: Message, number: int) -> Message:
    """Return the message with its calls' arguments as objects (dict) or as JSON text (str)."""
    what, calls = f"Message {number} has a tool call's arguments in a text that", []
    for call in message["tool_calls"]:
        arguments = call["function"]["arguments"]
        if kind is dict:
            arguments = _parsed(arguments, what)
        elif not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls}


def _carries_loss(fields: Message) -> bool:
    for key in _PARTIAL_LOSS:
        if key in fields:
            raise Unusable(
                f'has a "{key}", which is not implemented. Use a "weight" of 0 or 1 for the whole '
                "message."
            )
    carries_loss = True
    for key in _SWITCHES.keys() & fields.keys():
        if (value := fields[key]) not in (0, 1):
            raise Unusable(
                f'has "{key}": {_brief(value)}. A turn carries loss or does not, so use 0 or 1.'
            )
        if value != _SWITCHES[key]:
            carries_loss = False
        elif fields["role"] != "assistant":
            raise Unusable(
                f'has "{key}": {show(value)}, but a {fields["role"]} message never carries loss. '
                "Remove the field."
            )
    return carries_loss


def _system_message(text: Any, first: Message) -> list[Message]:
    """Return what a "system" column adds before the first message."""
    if not text or (first["role"] == "system" and first["content"] == text):
        return []
    if not isinstance(text, str):
        raise Unusable(f'The "system" column holds {_brief(text)}. Give a text, or rename it.')
    if first["role"] == "system":
        raise Unusable(
            'The "system" column differs from the conversation\'s own system message. Keep one.'
        )
    return [{"role": "system", "content": text}]


def _extras(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return the row's tools and documents. OpenAI's older format lists "functions" as tools."""
    names = ("tools", "documents", "functions")
    extras = {name: each for name in names if name in row and (each := _objects(row[name], name))}
    for function in extras.pop("functions", ()):
        extras.setdefault("tools", []).append({"type": "function", "function": function})
    return extras


def _objects(value: Any, column: str) -> list[dict[str, Any]]:
    what = f'The "{column}" column'
    listed = _parsed(value, what) or []
    if isinstance(listed, list):
        listed = [_parsed(each, what) for each in listed]
        if all(isinstance(each, dict) for each in listed):
            return listed
    raise Unusable(f"{what} holds {_brief(value)}. Give a list of objects, or rename it.")


def _options(row: Mapping[str, Any]) -> dict[str, Any]:
    what = 'The "chat_template_kwargs" column'
    options = _parsed(row.get("chat_template_kwargs"), what) or {}
    if not isinstance(options, dict):
        raise Unusable(f"{what} holds {_brief(options)}. Give an object.")
    if taken := options.keys() & {"messages", "tools", "documents", "add_generation_prompt"}:
        raise Unusable(f"{what} sets {min(taken)}, which is not an option. Remove it there.")
    return options


def _parsed(value: Any, what: str) -> Any:
    """Return the value, or what it stands for if it is JSON text, as it is in a CSV file."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError):
        raise Unusable(f"{what} is not valid JSON: {_brief(value)}. Correct it.") from None


def _brief(value: Any) -> str:
    text = json.dumps(value, default=str)
    return text if len(text) <= 60 else f"{text[:57]}..."
