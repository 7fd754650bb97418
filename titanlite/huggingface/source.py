"""Keeps what surrounds a Hugging Face model's weights, so that an export can give it back.

Every checkpoint of a run that began from such a model holds its config.json and generation settings
under source/. An export changes only those values that the run changed.
"""

from titanlite.config import Shape
from titanlite.data import Tokenizer
from titanlite.data.tokenizer import Files
from titanlite.huggingface.config_json import (
    Table,
    dump_json,
    lost_in_json,
    parse_json,
    shape_from_json,
    shape_to_json,
)
from titanlite.huggingface.pretrained import CONFIG, GENERATION, Pretrained
from titanlite.huggingface.tokenizer_files import chat_templates

_ROPE_KEYS = {"rope_theta", "rope_scaling"}


def source_files(origin: Pretrained, tokenizer: Tokenizer) -> Files:
    """Return what a model that goes on from `origin` with this tokenizer keeps of it."""
    files = dict(origin.source_files)
    if origin.resumed or not origin.tokenizer_path:
        return files
    own = origin.tokenizer()
    if own.files != tokenizer.files:
        files |= chat_templates(own)  # in case the new tokenizer has none
    if own.eos_id != tokenizer.eos_id:  # the model now learns to end its text with another token
        for name in files.keys() & {CONFIG, GENERATION}:
            table = parse_json(files[name], name)
            stops = dict.fromkeys([*stop_ids(table), tokenizer.eos_id])
            files[name] = dump_json(table | {"eos_token_id": list(stops)})
    return files


def stop_ids(settings: Table) -> list[int]:
    """Return the ids at which a config.json or a generation_config.json ends a text."""
    stops = settings.get("eos_token_id")
    return stops if isinstance(stops, list) else [] if stops is None else [stops]


def exported_files(
    kept: Files, shape: Shape, tokenizer: Tokenizer, seq_len: int, dtype: str
) -> Files:
    """Return an export's files, apart from its weights and its tokenizer."""
    has_templates = bool(chat_templates(tokenizer))
    files = {n: c for n, c in kept.items() if not (has_templates and n.endswith(".jinja"))}
    if CONFIG in kept:
        table = _updated(parse_json(kept[CONFIG], CONFIG), shape, seq_len)
    else:
        ids = {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id}
        table = _long_enough(shape_to_json(shape), shape, seq_len) | ids
        files[GENERATION] = dump_json(ids)
    if GENERATION in kept:  # written anew, since transformers cannot read one with a BOM
        files[GENERATION] = dump_json(parse_json(kept[GENERATION], GENERATION))
    table.pop("transformers_weights", None)  # it names the source's weight file
    table |= dict.fromkeys(table.keys() & {"dtype", "torch_dtype"} or ["torch_dtype"], dtype)
    return files | {CONFIG: dump_json(table)}


def _updated(source: Table, shape: Shape, seq_len: int) -> Table:
    """Return the source's config.json, with the keys that the run has changed set anew."""
    before, now = shape_to_json(shape_from_json(source, CONFIG)), shape_to_json(shape)
    changed = {
        key: value for key, value in now.items() if key not in before or before[key] != value
    }
    table = source | changed | {"architectures": now["architectures"]}
    if "num_hidden_layers" in changed and "layer_types" not in now:
        table.pop("layer_types", None)  # a Llama does not read it, but its length is checked
    length = max(table.get("max_position_embeddings") or 0, shape.rope_original_length)
    table = _long_enough(table, shape, seq_len)
    if changed.keys() & _ROPE_KEYS or lost_in_json(shape, table):
        # Keys lean on each other: YaRN's factors may follow from the length, for one. Then all are
        # stated, in transformers 4's form alone.
        table.pop("rope_parameters", None)
        table = _long_enough(table | now, shape, max(seq_len, length))
    return table


def _long_enough(table: Table, shape: Shape, seq_len: int) -> Table:
    """Return the config.json with a context that is at least as long as that of training."""
    if seq_len <= (table.get("max_position_embeddings") or shape.rope_original_length):
        return table
    return table | {"max_position_embeddings": seq_len}
