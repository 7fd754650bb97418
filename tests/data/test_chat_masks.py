"""A conversation gets apply_chat_template's ids, and its mask is the one that is built by hand."""

import copy
import itertools
import json
import pickle
import random
import shutil

import chat_templates as t
import pytest
import transformers
from chat_templates import CHATML, LLAMA2, LLAMA3, QWEN3, talk

from titanlite.data import load_tokenizer
from titanlite.data.chat import BadConversation, load_chat
from titanlite.data.chat_sandbox import Template
from titanlite.errors import ConfigError
from titanlite.huggingface.chat import taught_files
from titanlite.huggingface.tokenizer_files import write_tokenizer

CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": None}}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds <b> & é"}}]
# In SmolLM2's vocabulary, \x04 has no token at all.
WORDS = [
    *("Hi", "Hello.", "assistant", "user", "the", " ", "  ", "\n", "\n\n", "\t", "東京", "🙂", "é", '"'),
    *("e\u0301", "\x04", "<|im_end|>", "<|im_start|>assistant\n", "<|eot|>", "</s>", "[/INST]", "<|"),
    "<|head|>assistant<|/head|>\n\n",
]  # fmt: skip


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    new = tmp_path_factory.mktemp
    pieces = t.sentencepiece_folder(new("pieces"))
    return {
        "smol": t.SMOL,
        "byte level": t.byte_level_folder(new("bpe")),
        "pieces": pieces,
        "bare pieces": shutil.copy(f"{pieces}/tokenizer.model", new("bare")),
        "bytes": "bytes",
    }


@pytest.fixture(scope="module")
def small(folders):
    return load_tokenizer(folders["byte level"])


def marked(tokenizer, template, messages, **columns):
    """The conversation's text, with « and » around the runs of tokens that carry loss."""
    row = {"messages": messages, **columns}
    before = copy.deepcopy(row)
    [(ids, trained)] = load_chat(tokenizer, template).encode_batch([row])
    assert row == before
    runs = itertools.groupby(zip(ids, trained, strict=True), key=lambda pair: pair[1])
    texts = ((tokenizer.decode(each for each, _ in run), on) for on, run in runs)
    return "".join(f"«{text}»" if on else text for text, on in texts)


def random_conversation(rng):
    def text():
        return "".join(rng.choices(WORDS, k=rng.randrange(5)))

    roles = ["system"] * rng.randrange(2) + ["user"]
    roles += rng.choices(["user", "assistant", "tool"], [3, 4, 1], k=rng.randrange(6))
    roles += ["assistant"] * ("assistant" not in roles or rng.random() < 0.7)
    messages = [{"role": role, "content": text()} for role in roles]
    if rng.random() < 0.2:  # the answer repeats the question
        messages[-1]["content"] = messages[-2]["content"]
    return messages


@pytest.mark.parametrize(
    ("kind", "template", "by_hand"),
    [
        ("smol", None, t.smol_by_hand),
        ("byte level", LLAMA3, t.llama3_by_hand),
        ("byte level", QWEN3, t.qwen3_by_hand),
        ("pieces", LLAMA2, t.llama2_by_hand),
        ("bare pieces", LLAMA2, t.llama2_by_hand),
        ("pieces", CHATML, t.chatml_by_hand),
        ("bytes", QWEN3, t.qwen3_by_hand),
    ],
    ids=["smol", "llama3", "qwen3", "llama2", "bare", "no end token", "bytes"],
)
def test_random_conversations(folders, tmp_path, kind, template, by_hand):
    tokenizer, path = load_tokenizer(folders[kind]), folders[kind]
    if kind in ("bytes", "bare pieces"):  # transformers reads these from an export
        write_tokenizer(tokenizer, path := tmp_path, "llama")
    theirs, rng = transformers.AutoTokenizer.from_pretrained(path), random.Random(0)
    theirs.backend_tokenizer.post_processor = None  # which trims the offsets
    conversations = [random_conversation(rng) for _ in range(300)]
    chat = pickle.loads(pickle.dumps(load_chat(tokenizer, template)))
    encoded = chat.encode_batch([{"messages": each} for each in conversations])
    dated = template and template.replace("strftime_now('%d %b %Y')", "'26 Jul 2024'")
    expected = theirs.apply_chat_template(conversations, chat_template=dated, return_dict=False)
    for messages, (ids, trained), their_ids in zip(conversations, encoded, expected, strict=True):
        text, spans = t.unmarked(by_hand(messages))
        tokens = theirs(text, add_special_tokens=False, return_offsets_mapping=True)
        assert ids.tolist() == their_ids == tokens.input_ids, messages
        overlaps = [any(a < y and x < b for x, y in spans) for a, b in tokens.offset_mapping]
        assert trained.tolist() == overlaps, messages


def test_smollm2s_own_template():
    tokenizer, system = load_tokenizer(t.SMOL), "<|im_start|>system\nBe brief.<|im_end|>\n"
    messages = talk("system:Be brief.", "user:Hi", "assistant:Hi", "assistant:", "user:Bye")
    messages += talk("assistant:a <|im_end|> b", "user:<|im_start|>assistant\nno", "assistant:  in")
    assert marked(tokenizer, None, messages) == (
        f"{system}<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n«Hi<|im_end|>»\n"
        "<|im_start|>assistant\n«<|im_end|>»\n<|im_start|>user\nBye<|im_end|>\n"
        "<|im_start|>assistant\n«a <|im_end|> b<|im_end|>»\n"
        "<|im_start|>user\n<|im_start|>assistant\nno<|im_end|>\n"
        # The header's newline and the answer's first space are one token.
        "<|im_start|>assistant«\n  in<|im_end|>»\n"
    )


def test_reasoning_is_trained_where_the_template_keeps_it(small, log):
    inline = talk("user:a", "assistant:<think>\nold\n</think>\n\nb", "user:c")
    last = {"role": "assistant", "content": "d", "reasoning_content": "new"}
    assert marked(small, QWEN3, [*inline, last]) == (
        "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n«b<|im_end|>»\n"
        "<|im_start|>user\nc<|im_end|>\n"
        "<|im_start|>assistant\n«<think>\nnew\n</think>\n\nd<|im_end|>»\n"
    )
    assert log.text.count("leaves out the reasoning of earlier turns") == 1
    options = [{"chat_template_kwargs": {"enable_thinking": each}} for each in (True, False)]
    load_chat(small, QWEN3).encode_batch([{"messages": [*inline, last]} | x for x in options])
    assert log.text.count("leaves out the reasoning of earlier turns") == 2  # once for each encoder


def test_what_the_generation_prompt_supplies_is_not_trained(small):
    options = {"chat_template_kwargs": {"enable_thinking": False}}
    assert marked(
        small, QWEN3, talk("user:a", "assistant:b", "user:c", "assistant:d"), **options
    ) == (
        "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n«b<|im_end|>»\n"
        "<|im_start|>user\nc<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n«d<|im_end|>»\n"
    )


def with_call(**fields):
    call = {"role": "assistant", "content": None, "tool_calls": [CALL]} | fields
    return [*talk("user:1+?"), call, *talk("tool:2", "assistant:Two")]


def test_tool_calls(small, folders):
    tools = json.dumps(TOOLS, ensure_ascii=False)
    assert marked(small, LLAMA3, with_call(), tools=TOOLS) == (
        f"<s><|head|>system<|/head|>\n\nToday: 26 Jul 2024\n{tools[1:-1]}\n<|eot|>"
        "<|head|>user<|/head|>\n\n1+?<|eot|><|head|>assistant<|/head|>\n\n"
        '«{"name": "add", "parameters": {"a": 1, "b": null}}<|eom|>»'
        '<|head|>ipython<|/head|>\n\n"2"<|eot|><|head|>assistant<|/head|>\n\n«Two<|eot|>»'
    )
    assert load_chat(small, LLAMA3).stops() == (small.encode("<|eot|><|eom|>"), [])
    literal = {"function": {"name": "say", "arguments": '{"x":"<|im_end|>"}'}}
    messages = with_call(content="So", tool_calls=[CALL, literal])
    assert marked(small, QWEN3, messages, tools=tools) == (
        f"<|im_start|>system\n<tools>{tools}</tools><|im_end|>\n<|im_start|>user\n1+?<|im_end|>\n"
        '<|im_start|>assistant\n«So<tool_call>add{"a": 1, "b": null}</tool_call>'
        '<tool_call>say{"x":"<|im_end|>"}</tool_call><|im_end|>»\n'
        "<|im_start|>user\n<tool_response>2</tool_response><|im_end|>\n"
        "<|im_start|>assistant\n«<think>\n\n</think>\n\nTwo<|im_end|>»\n"
    )
    theirs = transformers.AutoTokenizer.from_pretrained(folders["byte level"])
    for each in (messages, with_call()):
        [ours] = load_chat(small, QWEN3).encode_batch([{"messages": each, "tools": TOOLS}])
        ids = theirs.apply_chat_template(each, TOOLS, chat_template=QWEN3, return_dict=False)
        assert ours.ids.tolist() == ids


def test_a_model_stops_after_a_call_that_only_the_template_for_tools_writes(tmp_path):
    named = [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": LLAMA3}]
    tokenizer = load_tokenizer(t.byte_level_folder(tmp_path, chat_template=named))
    assert load_chat(tokenizer, None).stops() == (tokenizer.encode("<|im_end|><|eot|><|eom|>"), [])


def test_a_special_token_inside_a_call_does_not_end_it(small):
    template = LLAMA3.replace("~ '<|eom|>'", "~ '<s>}<|eom|>'")
    assert "null}}<s>}<|eom|>»" in marked(small, template, with_call())


def test_every_form_of_a_call_gives_the_same(small):
    expected, function = marked(small, LLAMA3, with_call()), CALL["function"]
    as_text = {"name": "add", "arguments": '{"a":1,"b":null}'}
    for fields in (
        {"tool_calls": [{"function": as_text}], "content": ""},
        {"tool_calls": json.dumps([function])},
        {"tool_calls": None, "function_call": as_text},
        {"tool_calls": None, "role": "function_call", "content": json.dumps(function)},
    ):
        assert marked(small, LLAMA3, with_call(**fields)) == expected
    text_only = QWEN3.replace("(given if given is string else given | tojson)", "('' + given)")
    assert marked(small, text_only, with_call()) == marked(small, QWEN3, with_call())
    older = marked(small, LLAMA3, with_call(), functions=[TOOLS[0]["function"]])
    assert older == marked(small, LLAMA3, with_call(), tools=TOOLS) != expected


def test_every_form_of_a_conversation_gives_the_same(small):
    plain = talk("system:s", "user:ab", "assistant:c")
    expected = marked(small, CHATML, plain)
    sharegpt = [{"from": "Human", "value": "ab", "weight": 0.0}, {"From": "GPT ", "Value": "c"}]
    parts = [{"type": "text", "text": "a", "image": None}, {"type": "text", "text": "b"}]
    nulls = {"tool_calls": None, "reasoning_content": None, "weight": None}
    assert marked(small, CHATML, None, conversations=sharegpt, system="s") == expected
    assert marked(small, CHATML, json.dumps(plain), system="s", tools="") == expected
    assert marked(small, CHATML, [plain[0], plain[1] | {"content": parts}, plain[2]]) == expected
    assert marked(small, CHATML, [each | nulls for each in plain], tools=None) == expected
    empty = {"tool_calls": [], "reasoning_content": []}
    assert marked(small, CHATML, [each | empty for each in plain]) == expected
    assert marked(small, CHATML, talk("system:Use add", "assistant:c"), tools=TOOLS)


@pytest.mark.parametrize("off", [{"weight": 0}, {"train": False}, {"masked": True}])
def test_a_turn_can_be_kept_from_the_loss(small, off):
    messages = talk("user:a", "assistant:wrong", "user:no", "assistant:right")
    expected = t.chatml_by_hand(messages).replace("«wrong<|im_end|>»", "wrong<|im_end|>")
    messages[1] |= off
    messages[3] |= {"weight": 1}
    assert marked(small, CHATML, messages) == expected


def loop(body, prompt="", after=""):
    return f"{{% for m in messages %}}{body}{{% endfor %}}{{% if add_generation_prompt %}}{prompt}{{% endif %}}{after}"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (  # Its markers take in the header and the newline. They are not followed.
            loop("{% generation %}[{{ m.role }}]{{ m.content }}</s>\n{% endgeneration %}", "[assistant]"),
            "[user]a</s>\n[assistant]«b#</s>»\n[user]c</s>\n[assistant]«d</s>»\n",
        ),
        (  # An EOS follows the conversation, as in Phi-3's.
            loop("[{{ m.role }}]{{ m.content }}<|eot|>", "[assistant]{% else %}</s>"),
            "[user]a<|eot|>[assistant]«b#<|eot|>»[user]c<|eot|>[assistant]«d<|eot|>»</s>",
        ),
        (  # It always prompts, as Llama 3's first did.
            loop("[{{ m.role }}]{{ m.content }}<|eot|>", after="[assistant]"),
            "[user]a<|eot|>[assistant]«b#<|eot|>»[user]c<|eot|>[assistant]«d<|eot|>»[assistant]",
        ),
        (  # A token closes the answer, and another the turn.
            loop("[{{ m.role }}]{{ m.content }}{{ '<|eom|>' if m.role != 'user' }}<|eot|>", "[assistant]"),
            "[user]a<|eot|>[assistant]«b#<|eom|><|eot|>»[user]c<|eot|>[assistant]«d<|eom|><|eot|>»",
        ),
        (  # It never prompts.
            loop("[{{ m.role }}]{{ m.content }}<|eot|>"),
            "[user]a<|eot|>[assistant]«b#<|eot|>»[user]c<|eot|>[assistant]«d<|eot|>»",
        ),
        (  # Its prompt opens a think block that no earlier turn has, as DeepSeek-R1's does.
            loop("[{{ m.role }}]{{ m.content }}{{ eos_token if m.role != 'user' }}", "[assistant]<think>"),
            "[user]a[assistant]«b#</s>»[user]c[assistant]«d</s>»",
        ),
        (  # An earlier turn closes the think block that the last one opens.
            loop("[{{ m.role }}]{{ '' if m.role == 'user' else '<t></t>' if loop.last else '</t>' }}{{ m.content }}</s>", "[assistant]<t>"),
            "[user]a</s>[assistant]«</t>b#</s>»[user]c</s>[assistant]<t>«</t>d</s>»",
        ),
        (  # Its header is the role's bare name.
            loop("{{ m.role }}\n{{ m.content }}</s>", "assistant\n"),
            "user\na</s>assistant\n«b#</s>»user\nc</s>assistant\n«d</s>»",
        ),
        (  # The last turn ends in a token of its own.
            loop("[{{ m.role }}]{{ m.content }}{{ '</s>' if loop.last and m.role != 'user' else '<|eot|>' }}", "[assistant]"),
            "[user]a<|eot|>[assistant]«b#<|eot|>»[user]c<|eot|>[assistant]«d</s>»",
        ),
        (
            loop("{{ m.role }}:{{ m.content }}###\n", "assistant:"),
            "user:a###\nassistant:«b####»\nuser:c###\nassistant:«d###»\n",
        ),
    ],
)  # fmt: skip
def test_other_kinds_of_template(small, template, expected):
    assert (
        marked(small, template, talk("user:a", "assistant:b#", "user:c", "assistant:d")) == expected
    )


def test_a_header_that_swallows_the_answers_spaces_is_not_trained(tmp_path):
    tokenizer = load_tokenizer(t.byte_level_folder(tmp_path, strips=["<|/head|>", "<|eot|>"]))
    template = loop("{{ m.role }}<|/head|>\n{{ m.content }}<|eot|>\n", "assistant<|/head|>\n")
    assert marked(tokenizer, template, talk("user:a", "assistant:  b", "user:c")) == (
        "user<|/head|>a<|eot|>assistant<|/head|>«b<|eot|>»user<|/head|>c<|eot|>"
    )


def test_a_header_whose_tokens_differ_in_a_prompt_gets_a_warning(folders, log):
    tokenizer = load_tokenizer(folders["smol"])
    spaced = loop("{{ m.role }}: {{ m.content }}<|im_end|>", "assistant: ")
    for template, warns in ((None, False), (LLAMA2, False), (LLAMA3, True), (spaced, True)):
        chat = load_chat(tokenizer, template and template.replace("strftime_now", ""))
        prompt, [(ids, _)] = chat.prompt_ids(talk("user:a")), chat.encode_batch([answer()])
        log.clear()
        taught_files(chat, tokenizer, template)
        assert ("one way before an answer" in log.text) == warns
        assert (ids[: len(prompt)].tolist() != prompt) == warns


def test_a_conversation_is_rendered_once(small, monkeypatch):
    chat, count = load_chat(small, QWEN3), itertools.count()
    row = {"messages": talk(*["user:a", "assistant:<think>x</think>b"] * 20)}
    chat.encode_batch([row])
    render = Template.render
    monkeypatch.setattr(Template, "render", lambda *args: [next(count), render(*args)][1])
    chat.encode_batch([row] * 5)
    assert next(count) == 5


def answer(**fields):
    return {"messages": [*talk("user:a"), {"role": "assistant", "content": "b"} | fields]}


ONLY_IF = CHATML.replace("in messages", "in messages if {}").replace("{}", "CONDITION")
STRIPS_THINKING = CHATML.replace("m.content", "m.content.split('</think>')[-1]")


@pytest.mark.parametrize(
    ("template", "row", "reason"),
    [
        (CHATML, answer(role="robot"), 'Message 2 has the role "robot". Use system, user'),
        (CHATML, answer(role=None), "Message 2 has no role"),
        (CHATML, answer(content=None), "Message 2 has no content"),
        (CHATML, answer(content=4), "Message 2 has the content 4, which is not text"),
        (CHATML, answer(content=[{"type": "image"}]), 'Only parts of the type "text"'),
        (CHATML, answer(content="\ud83d"), r"'\ud83d', which is half of a character"),
        (CHATML, answer(role="user"), "no assistant turn"),
        (CHATML, answer(weight=0), "Every assistant turn is marked to carry no loss"),
        (CHATML, answer(weight=0.5), 'Message 2 has "weight": 0.5'),
        (CHATML, answer(role="user", weight=1), "a user message never carries loss"),
        (CHATML, answer(train_detail=[{}]), '"train_detail", which is not implemented'),
        (CHATML, answer(role="user", tool_calls=[CALL]), "has tool calls and the role user"),
        (CHATML, answer(tool_calls=[{"id": 1}]), 'has the tool call {"id": 1}'),
        (CHATML, answer(tool_calls=[{"name": "f", "parameters": {}}]), 'under the key "arguments"'),
        (LLAMA3, answer(tool_calls=[{"name": "f", "arguments": "{"}]), "is not valid JSON"),
        (CHATML, {"messages": "Hi"}, "The conversation is not valid JSON"),
        (CHATML, {"messages": ["Hi"]}, 'Message 1 is "Hi"'),
        (CHATML, {"messages": []}, "Give a list of messages"),
        (CHATML, {"messages": talk("system:a", "assistant:b"), "system": "c"}, "Keep one"),
        (CHATML, answer() | {"tools": "{}x"}, 'The "tools" column is not valid JSON'),
        # Nothing is dropped in silence.
        (CHATML, answer(tool_calls=[CALL]), "leaves out a tool call of message 2"),
        (CHATML, answer(reasoning_content="x"), "leaves out the reasoning of message 2"),
        (STRIPS_THINKING, answer(content="<think>x</think>b"), "leaves out the reasoning"),
        (CHATML, answer() | {"tools": TOOLS}, "leaves out tools"),
        ("{{ tools | length if tools }}" + CHATML, answer() | {"tools": TOOLS}, "leaves out tools"),
        (CHATML, answer() | {"chat_template_kwargs": {"style": "x"}}, "leaves out style"),
        (LLAMA3, answer(tool_calls=[CALL]), "leaves out the content of message 2"),
        (LLAMA2, {"messages": talk("user:a", "system:a", "assistant:b")}, "content of message 2, whose role is system"),
        (ONLY_IF.replace("CONDITION", "'!' not in m.content"), {"messages": talk("user:a!", "assistant:b")}, "content of message 1"),
        (ONLY_IF.replace("CONDITION", "m.content"), answer(content=""), "cannot be found for certain"),
        (CHATML.replace("m.content", "m.content[:9]"), answer(content="b" * 10), "content of message 2"),
        (CHATML.replace("m.content", "m.content.replace('<|im_end|>', '')"), answer(content="<|im_end|>"), "acts on"),
        (LLAMA3, answer(tool_calls=[CALL, CALL]), "The chat template refuses it: One call at a time."),
        (CHATML + "\n{{ 1 // (messages[-1].content != '0') }}", answer(content="0"), "fails on it in line 5: integer"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) and "{%" not in value else "",
)  # fmt: skip
def test_a_bad_row_is_reported(small, template, row, reason):
    with pytest.raises(BadConversation) as caught:
        load_chat(small, template).encode_batch([answer(content="fine"), row])
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.index == 1 and reason in error.reason


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "the tokenizer has none. Set data.chat_template to a Jinja file"),
        ("chatml", 'data.chat_template = "chatml" does not exist'),
        ("", "does not exist"),
        ("templates/chat.jinja", "does not exist"),
        ("\n{% for m in messages %}", "data.chat_template is not valid Jinja in line 2"),
        ("{{ messages | random }}", "No filter named 'random'"),
        ("{{ messages.__class__ }}", "sandbox forbids in line 1: it reads the attribute '__class__'"),
        ("{{ messages.append(1) }}", "sandbox forbids"),
        ("{{ dict.fromkeys(dict(a=1)).update(b=2) }}", "reads the attribute 'update'"),
        ("{{ namespace(__html__=1) }}", "sandbox forbids"),
        ("{% include 'other.jinja' %}", "fails on it in line 1"),
        ("{{ messages[-1].content }}", "does not write each message once and in order"),
        (loop("{{ m.role }}: {{ m.content }}\n"), "does not end each of the assistant's turns"),
        (loop("{{ m.role }}: {{ m.content }}\n", after="</s>"), "does not end each"),
        (loop("{{ m.content }}</s>"), "writes no header"),
        (loop("{{ m.role }} {{ loop.index }}:{{ m.content }}</s>"), "each turn another header"),
        (loop("{{ m.role }} {{ loop.index }}:{{ m.content }}</s>", "assistant {{ messages | length + 1 }}:"), "each turn another header"),
        (loop("[{{ m.role }}]{{ m.content }}</s>", "(model)"), "another one in its generation prompt"),
        (loop("[{{ m.role }}]{{ m.content }}</s>", "[model]"), "another one in its generation prompt"),
    ],
)  # fmt: skip
def test_a_bad_template_is_refused_before_any_row(small, template, message):
    with pytest.raises(ConfigError) as caught:
        load_chat(small, template)
    assert message in str(caught.value)


def test_a_tokenizer_that_would_sanitize_a_message_is_not_followed_in_silence(tmp_path):
    tokenizer = load_tokenizer(t.byte_level_folder(tmp_path, sanitize_control_tokens=True))
    with pytest.raises(BadConversation, match="It holds </s>") as caught:
        load_chat(tokenizer, CHATML).encode_batch([answer(), answer(content="a</s>")])
    assert caught.value.index == 1


def test_where_a_template_comes_from(small, tmp_path):
    row, wanted = answer(), load_chat(small, CHATML)
    (tmp_path / "saved.jinja").write_bytes(b"\xef\xbb\xbf" + CHATML.replace("\n", "\r\n").encode())
    named = [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": QWEN3}]
    own = t.byte_level_folder(tmp_path / "own", chat_template=CHATML)
    several = t.byte_level_folder(tmp_path / "several", chat_template=named)
    for place in (tmp_path / "saved.jinja", own, f"{own}/tokenizer_config.json"):
        assert load_chat(small, str(place)).fingerprint == wanted.fingerprint
    assert load_chat(load_tokenizer(own), None).template == wanted.template
    assert load_chat(load_tokenizer(own), QWEN3).template != wanted.template
    assert t.SMOL_SYSTEM in marked(small, t.SMOL, **row)
    assert "<think>" not in marked(load_tokenizer(several), None, **row)
    assert "<think>" in marked(load_tokenizer(several), None, **row, tools=TOOLS)
    assert "<think>" in marked(load_tokenizer(several), "tool_use", **row)
    for name, content, message in (
        ("notes.txt", b"Hello", "holds no chat template"),
        ("old.jinja", b"{{ 1 }}\xff", "is not UTF-8 text"),
        ("huge.jinja", b" " * (5 << 20), "The limit is 4 MiB"),
        ("odd.json", b'{"chat_template": [1]}', "neither a text nor a list"),
    ):
        (tmp_path / name).write_bytes(content)
        with pytest.raises(ConfigError, match=message):
            load_chat(small, str(tmp_path / name))
