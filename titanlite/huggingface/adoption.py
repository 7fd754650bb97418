"""Fits a run's config to the trained model that it starts from.

The model decides the shape and the tokenizer. A few keys may change them in ways that keep the
weights' meaning. Any other key that disagrees with the model is refused.
"""

import dataclasses
from typing import Any

from titanlite.config import Config, Shape, model_shape
from titanlite.config.schema import Model
from titanlite.config.shapes import PRESETS, shape_overrides
from titanlite.data import Tokenizer, sources
from titanlite.data.model_files import parse_json
from titanlite.data.tokenizer import PROBE, TokenizersTokenizer
from titanlite.errors import ConfigError, show
from titanlite.huggingface.config_json import model_type
from titanlite.huggingface.mixtures import MIXTURE
from titanlite.huggingface.pretrained import CONFIG, Pretrained
from titanlite.log import logger
from titanlite.models.rope import yarn_attention_factor

# What decides which weights exist, and their sizes.
_STRUCTURE = (
    *("dim", "n_layers", "n_heads", "n_kv_heads", "head_dim", "ffn_dim", "vocab_size"),
    *("qk_norm", "qkv_bias", "out_bias", "ffn_bias", "n_experts", "expert_dim", "dense_layers"),
)
# Raising one of these adds tensors, and leaves the model's own as they are.
_ADDING_TENSORS = ("n_layers", "qk_norm", "qkv_bias", "out_bias", "ffn_bias")
# Tensor parallelism must divide a grown vocabulary, whose size is not to depend on the layout.
_ROW_MULTIPLE = 16


def adopt(
    config: Config, pretrained: Pretrained, scoring: list[str] | None = None
) -> tuple[Config, Shape]:
    """Return the config with the model's family, shape and tokenizer, and that shape.

    `scoring` names the data that the model is to be scored on, if it is not to be trained.
    """
    model, name = config.model, pretrained.name
    pretrained.check_code(model)
    changes, problems = _changes(config, pretrained)
    shape = dataclasses.replace(pretrained.shape, **changes)
    labels = _nearest_preset(pretrained.shape)
    if pretrained.config:
        labels = {"name": pretrained.config.model.name, "flavor": pretrained.config.model.flavor}
    if model.flavor != Model().flavor:
        if not problems and _structure(model_shape(model)) != _structure(shape):
            problems.append(
                f'model.name = "{model.name}" and model.flavor = "{model.flavor}" do not have the '
                f"shape of {name}. Remove the two keys."
            )
    elif not model.name.startswith("llama") and model.name != labels["name"]:
        problems.append(
            f'model.name = "{model.name}", but {name} is a {labels["name"]} model. Remove the key.'
        )
    tokenizer_path = model.tokenizer_path or pretrained.tokenizer_path
    if not tokenizer_path and not sources.are_token_ids(scoring or _training_data(config), config):
        problems.append(
            f"{name} has no tokenizer. Name the one that it learnt in model.tokenizer_path."
        )
    problems += _length_problems(config, shape, name)
    if problems:
        raise ConfigError(*problems)

    for key, value in changes.items():
        was = show(getattr(pretrained.shape, key))
        logger.info("model.%s = %s replaces the %s of %s.", key, show(value), was, name)
    if tokenizer_path and (scoring is not None or not _continues_run(config, pretrained)):
        tokenizer = _checked_tokenizer(tokenizer_path, pretrained)
        if scoring is None:
            shape = _with_room(shape, tokenizer, model)
    if (added := shape.vocab_size - pretrained.shape.vocab_size) > 0:
        logger.info(
            "The embedding grows from %d to %d rows. The %d new rows of it, and of the head, "
            "start as the mean of the others.",
            *(pretrained.shape.vocab_size, shape.vocab_size, added),
        )
    if scoring is None and not pretrained.config:  # otherwise the first run has said this
        _name_unused_settings(pretrained, model)
    keys = {key: value for key, value in vars(shape).items() if key in Model.model_fields}
    keys |= labels | {"tokenizer_path": tokenizer_path}
    return config.replace({f"model.{key}": value for key, value in keys.items()}), shape


def _continues_run(config: Config, pretrained: Pretrained) -> bool:
    """Tell whether the optimizer's state is loaded too, which fixes the size of every tensor."""
    return pretrained.resumed or not config.checkpoint.initial_load_model_only


def _changes(config: Config, pretrained: Pretrained) -> tuple[dict[str, Any], list[str]]:
    """Return the changes to the model's shape that the config asks for, and those it may not."""
    changes, problems = {}, []
    for key, value in shape_overrides(config.model).items():
        was, remedy = getattr(pretrained.shape, key), "Remove the key."
        if (tuple(value) if isinstance(value, list) else value) == was:
            continue
        allowed = key.startswith("rope_") or (key == "tie_embeddings" and was)
        if key == "vocab_size" and value > was:
            allowed = not _continues_run(config, pretrained)
            remedy = (
                "The embedding grows only in a new run: in another job.dump_folder, with "
                "checkpoint.initial_load_model_only = true."
            )
        elif key in _ADDING_TENSORS and value > was:
            allowed = bool(config.checkpoint.initial_load_fresh)
            remedy = "Remove the key, or name the new tensors in checkpoint.initial_load_fresh."
        if allowed:
            changes[key] = value
        else:
            problems.append(
                f"model.{key} = {show(value)}, but {pretrained.name} has {show(was)}. {remedy}"
            )
    if (factor := changes.get("rope_scaling_factor")) and pretrained.shape.rope_type == "yarn":
        changes.setdefault("rope_attention_factor", yarn_attention_factor(factor))
    if factor == 1 and pretrained.shape.rope_type == "dynamic":
        changes.setdefault("rope_type", "linear")  # which, at a factor of 1, scales nothing
    return changes, problems


def _length_problems(config: Config, shape: Shape, name: str) -> list[str]:
    longest = max(config.training.seq_len, config.validation.seq_len or 0)
    if shape.rope_type != "dynamic" or longest <= shape.rope_original_length:
        return []
    return [
        f'{name} has rope_type = "dynamic", which is implemented up to its own length of '
        f"{shape.rope_original_length:,} tokens, and seq_len = {longest:,}. Use shorter sequences, "
        "or model.rope_scaling_factor = 1 with a larger model.rope_theta."
    ]


def _name_unused_settings(pretrained: Pretrained, model: Model) -> None:
    """Say which of the training settings in config.json do not apply here."""
    name, table = pretrained.name, parse_json(pretrained.source_files[CONFIG], CONFIG)
    if rate := table.get("attention_dropout"):
        logger.warning("%s has attention_dropout = %s. It is trained without dropout.", name, rate)
    if pretrained.shape.n_experts and (weight := table.get("router_aux_loss_coef")) is not None:
        logger.info(
            "%s has router_aux_loss_coef = %s, for a loss that transformers pools over all layers. "
            "It is not used: each layer is balanced with model.balance_loss = %s.",
            *(name, weight, model.balance_weight),
        )


def _structure(shape: Shape) -> list[Any]:
    # If every block has experts, no weight has the size of ffn_dim.
    unused = "ffn_dim" if shape.n_experts and not shape.dense_layers else None
    return [getattr(shape, key) for key in _STRUCTURE if key != unused]


def _nearest_preset(shape: Shape) -> dict[str, str]:
    """Return a family and a flavor. They are only labels: every shape key is set beside them."""
    for family, flavors in reversed(PRESETS.items()):
        for flavor in flavors:
            labels = {"name": family, "flavor": flavor}
            if _structure(model_shape(Model.model_validate(labels))) == _structure(shape):
                return labels
    kind = model_type(shape)
    return {"name": {"llama": "llama3", MIXTURE: "qwen3"}.get(kind, kind), "flavor": Model().flavor}


def _checked_tokenizer(path: str, pretrained: Pretrained) -> Tokenizer:
    """Load the tokenizer, which must be the model's own, or that with more tokens."""
    tokenizer = pretrained.read_tokenizer(path)
    if path == pretrained.tokenizer_path or (own := pretrained.own_tokenizer) is None:
        return tokenizer
    # Libraries spell an unknown token differently, so the test text is to have none.
    text = "".join(each for each in PROBE if f"e{each}e" in own.decode(own.encode(f"e{each}e")))
    ids, own_ids = tokenizer.encode(text or PROBE), own.encode(text or PROBE)
    agrees = ids == own_ids or tokenizer.decode(own_ids).strip() == own.decode(own_ids).strip()
    if isinstance(tokenizer, TokenizersTokenizer) and isinstance(own, TokenizersTokenizer):
        # An added token may get another name, as Llama 3's reserved ones are meant to.
        moved = own.vocabulary.items() - tokenizer.vocabulary.items()
        renamed = own.added_tokens - tokenizer.vocabulary.keys()
        agrees = agrees and {token for token, _ in moved} <= renamed
    if not agrees:
        raise ConfigError(
            f'model.tokenizer_path = "{path}" gives other ids than that of {pretrained.name}. '
            "Remove the key, or name a tokenizer that only adds tokens to the model's own."
        )
    uses_new_tokens = max(ids, default=0) >= own.vocab_size
    if tokenizer.start_ids != own.start_ids or (ids != own_ids and not uses_new_tokens):
        logger.warning(
            'model.tokenizer_path = "%s" has the tokens of %s, but starts a document or splits its '
            "text otherwise than that model's own tokenizer.",
            path,
            pretrained.name,
        )
    return tokenizer


def _with_room(shape: Shape, tokenizer: Tokenizer, model: Model) -> Shape:
    """Return the shape with a row for each of the tokenizer's ids."""
    if tokenizer.vocab_size <= shape.vocab_size:
        return shape
    if model.vocab_size:
        raise ConfigError(
            f"model.vocab_size = {model.vocab_size}, but the tokenizer has "
            f"{tokenizer.vocab_size:,} ids. Set it to at least {tokenizer.vocab_size}, or "
            "remove it."
        )
    rows = tokenizer.vocab_size + -tokenizer.vocab_size % _ROW_MULTIPLE
    return dataclasses.replace(shape, vocab_size=rows)


def _training_data(config: Config) -> list[str]:
    training = config.training
    return [each.path for each in config.data.sources] or [
        training.dataset_path or training.dataset
    ]
