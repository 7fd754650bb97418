"""Small sets of conversations, with ids and labels worked out by hand for the byte tokenizer."""

import json
import random
from pathlib import Path

import numpy as np

TEMPLATE = (
    "{% if tools %}[{{ tools[0].name }}]{% endif %}"
    "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}$\n{% endfor %}"
    "{% if add_generation_prompt %}<a>{% endif %}"
)
NONE = -1  # the label of a token with no loss


def chat(*texts):
    """The user's and the assistant's messages in turn."""
    return [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(texts)]


def chats(count, tag="", seed=0, longest=6):
    rng = random.Random(seed)

    def text():
        return "".join(rng.choices("abcdefgh", k=rng.randrange(1, longest)))

    return [chat(f"{tag}{i}", *(text() for _ in range(rng.choice([1, 3])))) for i in range(count)]


def by_hand(messages, before=""):
    """The ids and the labels of one conversation."""
    pieces = [(before, False)]
    for each in messages:
        pieces += [(f"<{each['role'][0]}>", False)]
        pieces += [(each["content"] + "$", each["role"] == "assistant"), ("\n", False)]
    ids = [(id, trained) for text, trained in pieces for id in text.encode()]
    labels = [id if trained else NONE for id, trained in ids[1:]]
    return [id for id, _ in ids], [*labels, NONE]


def as_jsonl(conversations, column="messages"):
    return "".join(json.dumps({column: each}) + "\n" for each in conversations)


def chat_file(folder, conversations, name="chat.jsonl"):
    path = Path(folder, name)
    path.write_text(as_jsonl(conversations))
    return path


def with_template(template=TEMPLATE):
    return "--data.chat_template", _Word(template)


class _Word:
    """The harness splits strings as a shell would, and this is to stay whole."""

    def __init__(self, text):
        self.text = text

    def __str__(self):
        return self.text


def unpack(batches):
    """The ids and labels of each conversation in some batches, whose padding must have no loss."""
    found = []
    for row in (row for batch in batches for row in zip(*batch, strict=True)):
        cuts = np.flatnonzero(row[2] == 0)[1:]
        for ids, own, counted in zip(*(np.split(each, cuts) for each in row), strict=True):
            assert counted.tolist() == list(range(len(ids)))
            if (own != NONE).any():
                found.append((ids.tolist(), own.tolist()))
            else:
                assert not ids.any()
    return found
