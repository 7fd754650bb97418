"""transformers as the reference."""

import json

import torch
import torch.nn.functional as F
import transformers

from titanlite.cli import main
from titanlite.data import load_tokenizer
from titanlite.huggingface.tokenizer_files import write_tokenizer

transformers.logging.disable_progress_bar()

_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e4,
    "factor": 4.0,
    "low_freq_factor": 2.0,
    "high_freq_factor": 6.0,
    "original_max_position_embeddings": 24,
}
KINDS = {
    "llama2": ("llama", {"num_key_value_heads": 8}),
    "llama3": ("llama", {"rope_parameters": _LLAMA3_ROPE, "head_dim": 16, "rms_norm_eps": 1e-3}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 16, "tie_word_embeddings": True, "rope_theta": 300.0}),
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_WINDOWS = {"use_sliding_window": True, "sliding_window": 5}
OPTIONS = {
    "llama with biases": (
        "llama",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "rope_scaling": {"type": "linear", "factor": 3.0},
        },
    ),
    "qwen2 with windows": ("qwen2", _WINDOWS | {"max_window_layers": 2, "rope_scaling": _YARN}),
    "qwen3 with all": (
        "qwen3",
        _WINDOWS
        | {"layer_types": ["sliding_attention", "full_attention"] * 2, "attention_bias": True}
        | {"head_dim": 16, "rope_scaling": _YARN | {"truncate": False, "beta_fast": 4.0}},
    ),
}
# More than ten experts, so that sorting their keys as text would misplace them.
_EXPERTS = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
MIXTURES = {
    "mixture": ("qwen3_moe", _EXPERTS | {"norm_topk_prob": True, "router_aux_loss_coef": 0.02}),
    "mixture with all": (
        "qwen3_moe",
        _EXPERTS
        | _WINDOWS
        | {"decoder_sparse_step": 2, "mlp_only_layers": [3], "attention_bias": True}
        | {"head_dim": 16, "tie_word_embeddings": True, "rope_scaling": _YARN},
    ),
}


def save_reference(folder, kind, dtype=torch.float32, tokenizer=True, **saving):
    """Every weight is random, norms and biases too, and large enough for attention to matter."""
    model_type, settings = (KINDS | OPTIONS | MIXTURES)[kind]
    common = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4, "vocab_size": 320}
    common |= {
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "bos_token_id": None,
        "eos_token_id": 256,
    }
    config = transformers.AutoConfig.for_model(
        model_type, **common | json.loads(json.dumps(settings))
    )
    model, generator = (
        transformers.AutoModelForCausalLM.from_config(config),
        torch.Generator().manual_seed(0),
    )
    for name, each in model.named_parameters():
        each.data.normal_(1.0 if "norm" in name else 0.0, 0.15, generator=generator)
    model.to(dtype).save_pretrained(folder, **saving)
    if tokenizer:
        write_tokenizer(load_tokenizer("bytes"), folder, model_type)
    return load_reference(folder)


def load_reference(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model.requires_grad_(False)


def reference_loss(model, rows):
    return F.cross_entropy(model(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten()).item()


def reference_text(folder, prompt, count):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = load_reference(folder).generate(
        **tokenizer(prompt, return_tensors="pt"), do_sample=False, max_new_tokens=count
    )
    return tokenizer.decode(ids[0], skip_special_tokens=True)


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def command(capsys, *argv):
    """What a command prints. It runs in this process."""
    capsys.readouterr()
    main([str(each) for each in argv])
    return capsys.readouterr().out


def refused(capsys, *argv):
    try:
        command(capsys, *argv)
    except SystemExit as stop:
        assert stop.code == 2
        return capsys.readouterr().err
    raise AssertionError("The command was not refused.")
