"""Writes a tokenizer as files from which AutoTokenizer gives the ids of training.

A tokenizer that came with transformers' settings is copied as it is. Any other is converted to a
tokenizer.json.
"""

import contextlib
from pathlib import Path

from titanlite.data import load_tokenizer
from titanlite.data.auto_tokenizer import AutoTokenizer, transformers_files, write_files
from titanlite.data.chat_template import template_files, templates_in
from titanlite.data.model_files import dump_json, tokenizer_settings
from titanlite.data.tokenizer import Files, Tokenizer
from titanlite.data.tokenizer_json import as_tokenizer_json
from titanlite.errors import ConfigError

_OWN_CLASS = b"""from transformers import PreTrainedTokenizerFast


class AsSaved(PreTrainedTokenizerFast):
    pass
"""


def write_tokenizer(tokenizer: Tokenizer, folder: Path, model_type: str) -> None:
    """Write the tokenizer into a folder that already has the model's config.json."""
    if isinstance(tokenizer, AutoTokenizer):
        files = transformers_files(tokenizer.files)
        files.pop("config.json", None)
        write_files(files, folder)
        # The model's class, a Hub id and transformers' release all bear on how the files are read.
        with contextlib.suppress(ConfigError):
            if load_tokenizer(str(folder)).fingerprint == tokenizer.fingerprint:
                return
        for name in files:
            (folder / name).unlink()
    write_files(_converted(tokenizer, model_type), folder)


def chat_templates(tokenizer: Tokenizer) -> Files:
    """Return the tokenizer's chat templates as .jinja files, wherever it keeps them."""
    return template_files(templates_in(tokenizer.files))


def _converted(tokenizer: Tokenizer, model_type: str) -> Files:
    """Return a tokenizer.json, with settings under which transformers takes it as it is."""
    backend, settings = as_tokenizer_json(tokenizer), tokenizer_settings(tokenizer.files)
    for key in ("auto_map", "add_prefix_space", "added_tokens_decoder"):
        settings.pop(key, None)  # tokenizer.json already shows their effect
    settings |= {
        # Any other class would replace parts of tokenizer.json with its own.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": None if tokenizer.bos_id is None else backend.id_to_token(tokenizer.bos_id),
        "eos_token": backend.id_to_token(tokenizer.eos_id),
        "add_bos_token": bool(tokenizer.start_ids),
        "add_eos_token": backend.encode("a").ids[-1:] == [tokenizer.eos_id],
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    files = chat_templates(tokenizer) | {"tokenizer.json": backend.to_str(pretty=True).encode()}
    if model_type == "qwen2":
        # transformers 5 gives every qwen2 model Qwen's tokenizer class, unless there is an
        # auto_map. It runs the file only under trust_remote_code, with the same result.
        settings["auto_map"] = {"AutoTokenizer": [None, "tokenization.AsSaved"]}
        files["tokenization.py"] = _OWN_CLASS
    return files | {"tokenizer_config.json": dump_json(settings)}
