"""Keeps what surrounds a Hugging Face model's weights, so that an export can give it back.

Every checkpoint of a run that began from such a model holds its config.json and generation settings
under source/. An export changes only those values that the run changed.
"""

from titanlite.config import Shape
from titanlite.data import Tokenizer
from titanlite.data.model_files import dump_json, parse_json
from titanlite.data.tokenizer import Files
from titanlite.huggingface.chat import TAUGHT
from titanlite.huggingface.config_json import (
    CLASSES,
    Table,
    context_length,
    generation_from_json,
    shape_from_json,
    shape_to_json,
)
from titanlite.huggingface.pretrained import CONFIG, GENERATION, Pretrained
from titanlite.huggingface.tokenizer_files import chat_templates

_ROPE_KEYS = {"rope_theta", "rope_scaling"}


def source_files(origin: Pretrained, tokenizer: Tokenizer) -> Files:
    """Return what a model that goes on from `origin` with this tokenizer keeps of it."""
    files = dict(origin.source_files)
    if not tokenizer.model_templates:  # the tokenizer has brought a template of its own
        files.pop(TAUGHT, None)
    if origin.config and CONFIG in files:  # a later run on shorter sequences keeps this length
        table = parse_json(files[CONFIG], CONFIG)
        files[CONFIG] = dump_json(_long_enough(table, origin.config.training.seq_len))
    if origin.resumed or (own := origin.own_tokenizer) is None:
        return files
    if own.files != tokenizer.files:
        files |= chat_templates(own)  # in case the new tokenizer has none
    if own.eos_id != tokenizer.eos_id:  # the model now learns to end its text with another token
        for name in files.keys() & {CONFIG, GENERATION}:
            table = parse_json(files[name], name)
            stops = dict.fromkeys([*generation_from_json(table, name).stop_ids, tokenizer.eos_id])
            files[name] = dump_json(table | {"eos_token_id": list(stops)})
    return files


def exported_files(
    kept: Files, shape: Shape, tokenizer: Tokenizer, seq_len: int, dtype: str
) -> Files:
    """Return an export's files, apart from its weights and its tokenizer."""
    has_templates = TAUGHT in kept or bool(chat_templates(tokenizer))
    files = {n: c for n, c in kept.items() if not (has_templates and n.endswith(".jinja"))}
    files.pop(TAUGHT, None)
    if CONFIG in kept:
        table = _updated(_long_enough(parse_json(kept[CONFIG], CONFIG), seq_len), shape)
    else:
        ids = {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id}
        table = _long_enough(shape_to_json(shape), seq_len) | ids
        files[GENERATION] = dump_json(ids)
    if GENERATION in kept:  # written anew, since transformers cannot read one with a BOM
        files[GENERATION] = dump_json(parse_json(kept[GENERATION], GENERATION))
    table.pop("transformers_weights", None)  # it names the source's weight file
    table |= dict.fromkeys(table.keys() & {"dtype", "torch_dtype"} or ["torch_dtype"], dtype)
    return files | {CONFIG: dump_json(table)}


def _updated(table: Table, shape: Shape) -> Table:
    """Return the source's config.json, with the keys that no longer hold set anew."""
    wanted = shape_to_json(shape)
    del wanted["max_position_embeddings"]
    for _ in range(2):  # a new class has other defaults for the keys that the source left out
        read = shape_to_json(shape_from_json(table, CONFIG))
        changed = {key for key in wanted if key not in read or read[key] != wanted[key]}
        if changed & _ROPE_KEYS:  # they are stated together, in transformers 4's form alone
            changed |= _ROPE_KEYS
            table.pop("rope_parameters", None)
        if "mlp_only_layers" in changed:  # it then lists every dense layer
            changed.add("decoder_sparse_step")
        if "num_hidden_layers" in changed:
            table.pop("layer_types", None)
            changed |= wanted.keys() & {"layer_types"}
        table |= {key: wanted[key] for key in wanted if key in changed}
    return table | {"architectures": [CLASSES[table["model_type"]]]}


def _long_enough(table: Table, seq_len: int) -> Table:
    """Return the config.json with a context that is at least as long as that of training."""
    if seq_len <= context_length(table):
        return table
    return table | {"max_position_embeddings": seq_len}
