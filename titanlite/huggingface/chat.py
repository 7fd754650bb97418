"""Keeps the chat template that a model was taught with, from its checkpoints to its export.

The template is stored among the files under source/, which every later run passes on. So neither an
export nor `generate --chat` nor a run that goes on from the checkpoint needs the template's file.
"""

import shutil
from pathlib import Path

from titanlite.data import Tokenizer
from titanlite.data.auto_tokenizer import write_files
from titanlite.data.chat import ChatEncoder, load_chat
from titanlite.data.chat_template import OTHERS_FOLDER, Templates, template_files, templates_in
from titanlite.data.model_files import dump_json, parse_json
from titanlite.data.tokenizer import Files
from titanlite.errors import ConfigError, show
from titanlite.huggingface.config_json import generation_from_json
from titanlite.log import logger

TAUGHT, FORMAT = "titanlite_chat.json", 1


def taught_files(chat: ChatEncoder | None, tokenizer: Tokenizer, setting: str | None) -> Files:
    """Return what a run's checkpoints keep of its template, and warn of what an export will lack.

    `chat` is the encoder of the training data, if that has conversations.
    """
    if chat is None:
        if setting is None:
            return {}
        chat = load_chat(tokenizer, setting)
        logger.warning(
            "No training source holds conversations, so data.chat_template does not change what is "
            "trained. It is kept for validation, generate --chat and the export."
        )
    _warn_of_limits(chat)
    return {TAUGHT: dump_json({"format": FORMAT, "templates": chat.templates})}


def taught_templates(files: Files, model: str) -> Templates:
    """Return the templates that a checkpoint's files under source/ say it was taught with."""
    if TAUGHT not in files:
        return {}
    table = parse_json(files[TAUGHT], f"{model}/source/{TAUGHT}")
    if table.get("format") != FORMAT:
        raise ConfigError(f"A later titanlite wrote the chat template of {model}. Upgrade.")
    return table["templates"]


def write_chat(tokenizer: Tokenizer, folder: Path) -> None:
    """Give a finished export the model's templates, and make it stop where a turn ends."""
    chat = load_chat(tokenizer, None)
    _warn_of_limits(chat)
    if chat.templates != templates_in(tokenizer.files):
        shutil.rmtree(folder / OTHERS_FOLDER, ignore_errors=True)
        write_files(template_files(chat.templates), folder)
        if (path := folder / "tokenizer_config.json").exists():
            settings = parse_json(path.read_bytes(), path.name)
            if settings.pop("chat_template", None):  # other programs would prefer this one
                path.write_bytes(dump_json(settings))
    ends, _ = chat.stops()
    for path in (folder / "config.json", folder / "generation_config.json"):
        if path.exists():
            table = parse_json(path.read_bytes(), path.name)
            stops = generation_from_json(table, path.name).stop_ids
            if new := [each for each in ends if each not in stops]:
                path.write_bytes(dump_json(table | {"eos_token_id": new + stops}))


def _warn_of_limits(chat: ChatEncoder) -> None:
    for text in chat.stops()[1]:
        # A generation_config.json can list stop_strings, but the pipeline then fails.
        logger.warning(
            f"The chat template ends a turn with {show(text)}, which is not a special token of "
            "this tokenizer. generate --chat stops there, but transformers' pipeline needs "
            f"stop_sequence={show(text)}. To avoid that, add it to the tokenizer as one, or end "
            "turns with {{ eos_token }}."
        )
    for text in chat.ordinary_stops():
        logger.warning(
            f"The chat template ends a turn with {show(text)}, which the tokenizer does not mark "
            "as special. transformers' pipeline will stop there, but leave it in the answer. To "
            "avoid that, add the token with special_tokens=True."
        )
    if header := chat.unstable_header():
        logger.warning(
            f"This tokenizer encodes the end of {show(header)} one way before an answer and "
            "another at the end of a prompt, so the model will be prompted with a token that it "
            "was not trained on there. End the chat template's header with a single line break."
        )
    if header := chat.missing_prompt:
        logger.warning(
            f"The chat template does not write {show(header)} under add_generation_prompt, so "
            "transformers will not prompt the model for an answer. Add that to the template."
        )
