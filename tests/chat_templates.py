"""Chat templates that behave like published ones, and small tokenizers for them.

Each `…_by_hand` function writes the same text in plain Python, with « and » around what carries loss.
"""

import functools
import inspect
import io
import json
import re
import textwrap

import tokenizers
from sentencepiece import SentencePieceTrainer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
SPECIAL = [
    "<s>",
    "</s>",
    "<|im_start|>",
    "<|im_end|>",
    "<|head|>",
    "<|/head|>",
    "<|eot|>",
    "<|eom|>",
]

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# It trims, dates its system turn, writes a call in place of the content, and quotes a tool's result.
LLAMA3 = r"""
{%- macro head(role) %}{{ '<|head|>' ~ role ~ '<|/head|>\n\n' }}{% endmacro %}
{{- bos_token ~ head('system') ~ 'Today: ' ~ strftime_now('%d %b %Y') ~ '\n' }}
{%- for tool in tools or [] %}{{ tool | tojson ~ '\n' }}{% endfor %}
{%- if messages[0].role == 'system' %}{{ messages[0].content | trim }}{% set messages = messages[1:] %}{% endif %}
{{- '<|eot|>' }}
{%- for m in messages %}
  {%- if 'tool_calls' in m %}
    {%- if m.tool_calls | length > 1 %}{{ raise_exception('One call at a time') }}{% endif %}
    {%- set f = m.tool_calls[0].function %}
    {{- head('assistant') ~ {'name': f.name, 'parameters': f.arguments} | tojson ~ '<|eom|>' }}
  {%- elif m.role == 'tool' %}{{ head('ipython') ~ m.content | tojson ~ '<|eot|>' }}
  {%- else %}{{ head(m.role) ~ m.content | trim ~ '<|eot|>' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ head('assistant') }}{% endif %}"""

# It keeps reasoning only after the last question, and gives the last answer a think block always.
QWEN3 = r"""
{%- set state = namespace(question=-1) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set state.question = loop.index0 %}{% endif %}{% endfor %}
{%- if tools %}{{ '<|im_start|>system\n<tools>' ~ tools | tojson ~ '</tools><|im_end|>\n' }}{% endif %}
{%- for m in messages %}
  {%- if m.role == 'assistant' %}
    {%- set answer, thought = m.content or '', m.reasoning_content or '' %}
    {%- if not thought and '</think>' in answer %}
      {%- set thought = answer.split('</think>')[0].split('<think>')[-1] %}
      {%- set answer = answer.split('</think>')[-1].lstrip('\n') %}
    {%- endif %}
    {{- '<|im_start|>assistant\n' }}
    {%- if loop.index0 > state.question and (loop.last or thought) %}
      {{- '<think>\n' ~ thought.strip('\n') ~ '\n</think>\n\n' ~ answer.lstrip('\n') }}
    {%- else %}{{ answer }}{% endif %}
    {%- for call in m.tool_calls or [] %}
      {%- set given = call.function.arguments %}
      {{- '<tool_call>' ~ call.function.name ~ (given if given is string else given | tojson) ~ '</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
  {%- elif m.role == 'tool' %}
    {%- if loop.first or loop.previtem.role != 'tool' %}{{ '<|im_start|>user' }}{% endif %}
    {{- '\n<tool_response>' ~ m.content ~ '</tool_response>' }}
    {%- if loop.last or loop.nextitem.role != 'tool' %}{{ '<|im_end|>\n' }}{% endif %}
  {%- else %}{{ '<|im_start|>' ~ m.role ~ '\n' ~ m.content ~ '<|im_end|>\n' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\n' ~ ('<think>\n\n</think>\n\n' if enable_thinking is false else '') }}
{%- endif %}"""

# It has no generation prompt and no header of the assistant's own, and moves the system message.
LLAMA2 = r"""
{%- set system = '<<SYS>>' ~ messages[0].content ~ '<</SYS>>' if messages[0].role == 'system' else '' %}
{%- for m in messages[1 if system else 0:] %}
  {%- if m.role == 'user' %}{{ bos_token ~ '[INST] ' ~ (system if loop.first else '') ~ m.content.strip() ~ ' [/INST]' }}
  {%- elif m.role == 'tool' %}{{ '[RESULT] ' ~ m.content ~ ' [/RESULT]' }}
  {%- elif m.role == 'assistant' %}{{ ' ' ~ m.content.strip() ~ ' ' ~ eos_token }}
  {%- endif %}
{%- endfor %}"""


def chatml_by_hand(messages):
    return "".join(
        f"<|im_start|>assistant\n«{m['content']}<|im_end|>»\n"
        if m["role"] == "assistant"
        else f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n"
        for m in messages
    )


def smol_by_hand(messages):
    system = [] if messages[0]["role"] == "system" else [{"role": "system", "content": SMOL_SYSTEM}]
    return chatml_by_hand(system + messages)


def llama3_by_hand(messages):
    system = messages[0]["content"].strip() if messages[0]["role"] == "system" else None
    text = f"<s><|head|>system<|/head|>\n\nToday: 26 Jul 2024\n{system or ''}<|eot|>"
    for m in messages[system is not None :]:
        role, body = m["role"], m["content"].strip() + "<|eot|>"
        if role == "tool":
            role, body = "ipython", json.dumps(m["content"], ensure_ascii=False) + "<|eot|>"
        text += f"<|head|>{role}<|/head|>\n\n" + (f"«{body}»" if role == "assistant" else body)
    return text


def qwen3_by_hand(messages):
    *earlier, last = messages
    if last["role"] == "assistant":
        last = last | {"content": "<think>\n\n</think>\n\n" + last["content"].lstrip("\n")}
    merged = []
    for m in [*earlier, last]:
        if m["role"] == "tool":
            before = merged.pop()["content"] + "\n" if merged and "tool" in merged[-1] else ""
            content = f"{before}<tool_response>{m['content']}</tool_response>"
            m = {"role": "user", "content": content, "tool": True}
        merged.append(m)
    return chatml_by_hand(merged)


def llama2_by_hand(messages):
    text, system = "", ""
    for m in messages:
        if m["role"] == "system":
            system = f"<<SYS>>{m['content']}<</SYS>>"
        elif m["role"] == "user":
            text, system = f"{text}<s>[INST] {system}{m['content'].strip()} [/INST]", ""
        elif m["role"] == "tool":
            text += f"[RESULT] {m['content']} [/RESULT]"
        else:
            text += f"« {m['content'].strip()} </s>»"
    return text


@functools.cache
def _training_text():
    return inspect.getsource(textwrap) + "\n\n  Hello.\n  Hi\n\n\n" * 200


def byte_level_folder(folder, strips=(), **settings):
    """A tokenizer like Llama 3's and Qwen's. The tokens in `strips` swallow the spaces after them."""
    backend = tokenizers.ByteLevelBPETokenizer(unicode_normalizer="nfc", trim_offsets=True)
    special = [tokenizers.AddedToken(each, rstrip=each in strips) for each in SPECIAL]
    backend.train_from_iterator(
        [_training_text()], 310, show_progress=False, special_tokens=special
    )
    folder.mkdir(exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    return _with_settings(folder, tokenizer_class="PreTrainedTokenizerFast", **settings)


def sentencepiece_folder(folder, **settings):
    SentencePieceTrainer.train(
        sentence_iterator=iter(_training_text().splitlines()), model_writer=(model := io.BytesIO()),
        vocab_size=500, model_type="bpe", byte_fallback=True, normalization_rule_name="identity",
        remove_extra_whitespaces=False, minloglevel=2, num_threads=1,
    )  # fmt: skip
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return _with_settings(folder, tokenizer_class="LlamaTokenizer", **settings)


def _with_settings(folder, **settings):
    settings = {"bos_token": "<s>", "eos_token": "</s>"} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return str(folder)


def talk(*texts):
    """Messages from texts such as "user:Hi"."""
    return [dict(zip(("role", "content"), each.split(":", 1), strict=True)) for each in texts]


def unmarked(marked):
    """The text without its « and », and the (start, stop) of what they enclosed."""
    places = [m.start() - n for n, m in enumerate(re.finditer("[«»]", marked))]
    return re.sub("[«»]", "", marked), list(zip(places[::2], places[1::2], strict=True))
