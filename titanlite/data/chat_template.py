"""Finds the chat templates that data.chat_template names, or that came with the tokenizer.

A model may have several, by name. As in transformers, a conversation with tools takes the one
called "tool_use", and any other takes "default".
"""

import os
from pathlib import Path, PurePosixPath

from titanlite import storage
from titanlite.data import hub
from titanlite.data.model_files import Folder, open_folder, parse_json, tokenizer_settings
from titanlite.data.tokenizer import Files, Tokenizer
from titanlite.errors import ConfigError, either, show

Templates = dict[str, str]  # their texts, by name
DEFAULT, TOOL_USE = "default", "tool_use"
DEFAULT_FILE, OTHERS_FOLDER = "chat_template.jinja", "additional_chat_templates"
MOST_BYTES = 4 << 20

_WHAT_IT_TAKES = (
    "a Jinja file, the template's text, or the folder or Hub id of a model that has one, such as "
    "HuggingFaceTB/SmolLM2-135M-Instruct"
)


def find_templates(tokenizer: Tokenizer, setting: str | None) -> tuple[Templates, str]:
    """Return the templates to render with, and the words that name them in a message."""
    own = tokenizer.model_templates or templates_in(tokenizer.files)
    if setting is None:
        if not own:
            raise ConfigError(
                "Conversations need a chat template, and the tokenizer has none. Set "
                f"data.chat_template to {_WHAT_IT_TAKES}."
            )
        templates, what = own, "The model's chat template"
    elif setting in own:
        templates, what = {DEFAULT: own[setting]}, f'The chat template "{setting}"'
    elif _is_jinja(setting):
        templates, what = {DEFAULT: setting}, "data.chat_template"
    else:
        what = f"data.chat_template = {show(setting)}"
        try:
            templates = _read(setting, what)
        except ConfigError as error:
            hint = " Without the key, the model's own template is used." if own else ""
            raise ConfigError(f"{error}{hint}") from None
    if DEFAULT not in templates:
        raise ConfigError(
            f"{what} comes in several forms, and none is the default. Set data.chat_template to "
            f"{either(sorted(templates)) if setting is None else 'the file of one'}."
        )
    return templates, what


def templates_in(files: Files) -> Templates:
    """Return the templates among a tokenizer's files. A .jinja file wins over the settings."""
    if names := [name for name in files if name.endswith(".jinja")]:
        return {
            DEFAULT if name == DEFAULT_FILE else PurePosixPath(name).stem: _text(files[name], name)
            for name in names
        }
    return _from_settings(tokenizer_settings(files), "tokenizer_config.json")


def template_files(templates: Templates) -> Files:
    """Return the templates as the files that transformers reads them from."""
    paths = {name: f"{OTHERS_FOLDER}/{Path(name).name}.jinja" for name in templates}
    paths[DEFAULT] = DEFAULT_FILE
    return {paths[name]: text.encode() for name, text in templates.items()}


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _read(location: str, what: str) -> Templates:
    """Return the templates in a file, or in a model's folder."""
    local, is_url = Path(os.path.expanduser(location)), storage.is_url(location)
    parent, name = os.path.split(location)
    if is_url or os.path.isfile(local):
        folder = open_folder(parent, what) if is_url else Folder(parent or ".")
        if name and (path := folder.path(name)):
            return _read_file(path, what)
    elif not (location and os.path.isdir(local)):
        is_file_name = local.suffix.lower() in (".jinja", ".jinja2", ".j2", ".json", ".txt")
        if is_file_name or "/" not in location or not hub.could_be_id(location):
            raise ConfigError(f"{what} does not exist. Give {_WHAT_IT_TAKES}.")
    folder = open_folder(location, what)
    others = [f"{OTHERS_FOLDER}/{each}" for each in folder.names(OTHERS_FOLDER)]
    if templates := templates_in(folder.read("tokenizer_config.json", DEFAULT_FILE, *others)):
        return templates
    raise ConfigError(f"{what} holds no chat template. Give {_WHAT_IT_TAKES}.")


def _read_file(path: Path, what: str) -> Templates:
    if path.stat().st_size > MOST_BYTES:
        raise ConfigError(
            f"{what} is too large for a template. The limit is {MOST_BYTES >> 20} MiB."
        )
    if path.suffix.lower() == ".json":  # a tokenizer_config.json or a chat_template.json
        templates = _from_settings(parse_json(path.read_bytes(), what), what)
    else:
        text = _text(path.read_bytes(), what)
        templates = {DEFAULT: text} if _is_jinja(text) else {}
    if not templates:
        raise ConfigError(f"{what} holds no chat template. Give {_WHAT_IT_TAKES}.")
    return templates


def _text(content: bytes, what: str) -> str:
    try:
        return content.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise ConfigError(
            f"{what} is not UTF-8 text. Convert it, for example with iconv."
        ) from None


def _from_settings(settings: dict, what: str) -> Templates:
    found = settings.get("chat_template") or {}
    if isinstance(found, str):
        found = {DEFAULT: found}
    elif isinstance(found, list) and all(isinstance(each, dict) for each in found):
        found = {each.get("name"): each.get("template") for each in found}
    if not isinstance(found, dict) or not all(
        isinstance(each, str) for pair in found.items() for each in pair
    ):
        raise ConfigError(
            f"The chat_template in {what} is neither a text nor a list of named templates. Copy "
            "or download the file again."
        )
    return found
