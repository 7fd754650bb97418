"""Qwen3's mixtures of experts, against transformers: import, export, sampling and scoring."""

import dataclasses
import json
import shutil

import pytest
import torch
from harness import metrics, token_file
from hf_jobs import SEQ_LEN, in_layouts, logits, rows, train, trained, warm
from hf_models import (
    command,
    edit_json,
    load_reference,
    reference_loss,
    reference_text,
    refused,
    save_reference,
)
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, Qwen3MoeConfig

import titanlite
from titanlite.config import load_config, model_shape
from titanlite.errors import ConfigError
from titanlite.evaluation import generation
from titanlite.huggingface.adoption import adopt
from titanlite.huggingface.config_json import shape_from_json
from titanlite.huggingface.pretrained import open_pretrained
from titanlite.parallel.spawn import run_ranks

FUSED = {"save_original_format": False}
EXPERT = "model.layers.1.mlp.experts.{}.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    save_reference(folder := tmp_path_factory.mktemp("mixture"), "mixture")
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def our_logits(source, ids):
    with torch.no_grad():
        positions = torch.arange(ids.shape[1]).expand_as(ids)
        return titanlite.load_model(source)(ids, positions).unflatten(0, ids.shape)


def settings(folder):
    return AutoConfig.from_pretrained(folder).to_dict() | {"_name_or_path": None}


@pytest.mark.parametrize(
    ("kind", "saving", "key"),
    [
        ("mixture", {"max_shard_size": "50KB"}, "experts.11.up_proj.weight"),
        ("mixture with all", FUSED | {"dtype": torch.bfloat16}, "experts.gate_up_proj"),
    ],
)
def test_the_first_loss_is_transformers_and_the_export_is_its_source(tmp_path, kind, saving, key):
    model, tokens = (
        save_reference(source := tmp_path / "model", kind, **saving),
        token_file(tmp_path),
    )
    assert any(each.endswith(key) for f in source.glob("*.safetensors") for each in load_file(f))
    job = "--optimizer.lr 0 --checkpoint.enable --checkpoint.last_save_in_hf --training.dataset"
    with trained(warm(source, job, tokens, "--job.dump_folder", run := tmp_path / "run")):
        assert metrics(run)[1] == pytest.approx(reference_loss(model, rows(tokens)), abs=1e-5)
    out = run / "checkpoint/hf-1"
    torch.testing.assert_close(load_reference(out).state_dict(), model.state_dict(), atol=0, rtol=0)
    assert settings(out) == settings(source) | {"dtype": "float32"}
    assert EXPERT.format("11.down_proj") in load_file(out / "model.safetensors")


def test_transformers_4s_config_and_a_bin_file(folder, original, tmp_path):
    table = json.loads((folder / "config.json").read_text())
    table["num_experts"] = table.pop("num_local_experts")
    table["rope_theta"] = table.pop("rope_parameters")["rope_theta"]
    table |= {"max_window_layers": 2, "sliding_window": None, "rope_scaling": None}
    (folder / "config.json").write_text(json.dumps(table), encoding="utf-8-sig")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    ids = rows(token_file(tmp_path))
    expected = load_reference(original)(ids).logits
    torch.testing.assert_close(our_logits(folder, ids), expected, atol=1e-4, rtol=0)


def test_keys_that_are_left_out_mean_what_they_do_in_transformers():
    empty, full = {"model_type": "qwen3_moe"}, Qwen3MoeConfig().to_dict()
    assert shape_from_json(empty, "") == shape_from_json(full, "")


@pytest.mark.parametrize(
    "changes",
    [
        {"num_experts_per_tok": 12, "norm_topk_prob": False},
        {"num_experts_per_tok": 1, "rms_norm_eps": 0.1},
        {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 3},
        {"use_sliding_window": True, "sliding_window": None},
        {"output_router_logits": True, "pad_token_id": 3, "attention_dropout": 0.5},
    ],
)
def test_keys_that_no_tensor_shows_have_transformers_effect(folder, changes):
    edit_json(folder / "config.json", **changes)
    ids = rows(token_file(folder))
    expected = load_reference(folder)(ids).logits
    torch.testing.assert_close(our_logits(folder, ids), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "changes",
    [
        {"decoder_sparse_step": 3},
        {"mlp_only_layers": [2, 0, 2, 99, -1]},
        {"decoder_sparse_step": 5},
        {"num_experts": 0},
    ],
)
def test_the_same_layers_have_experts(changes):
    config = Qwen3MoeConfig(num_hidden_layers=4, **changes)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    sparse = [n for n, each in enumerate(model.model.layers) if hasattr(each.mlp, "experts")]
    shape = shape_from_json(config.to_dict(), "")
    assert (shape.sparse_layers, shape.parameters) == (sparse, model.num_parameters())


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"model_type": "mixtral"}, 'model_type = "mixtral"'),
        ({"model_type": "qwen2_moe"}, 'model_type = "qwen2_moe"'),
        ({"architectures": ["Qwen3MoeForTokenClassification"]}, "ForTokenClassification"),
        ({"num_experts": 8}, "num_experts = 8 and num_local_experts = 12"),
        ({"num_experts_per_tok": 13}, "num_experts_per_tok = 13, and only 12"),
        ({"num_local_experts": 10**9}, "num_local_experts"),
        ({"moe_intermediate_size": 0}, "moe_intermediate_size"),
        ({"moe_intermediate_size": 30}, "moe_intermediate_size = 30. The experts' grouped matmul"),
        ({"decoder_sparse_step": 0}, "decoder_sparse_step"),
        ({"mlp_only_layers": "all"}, "mlp_only_layers"),
        ({"num_local_experts": 11}, "model.layers.0.mlp.experts.11.down_proj.weight, which the"),
        ({"num_local_experts": 14}, "mlp.gate.weight as torch.float32 [12, 64], and config.json"),
        ({"moe_intermediate_size": 16}, "experts.0.gate_proj.weight as torch.float32 [24, 64]"),
        ({"model_type": "qwen3"}, "mlp.experts.0.down_proj.weight, which the"),
    ],
)
def test_a_config_that_does_not_make_the_model(folder, changes, expected):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ConfigError) as caught:
        titanlite.load_model(folder)
    assert expected in str(caught.value)


@pytest.mark.parametrize(
    ("name", "tensor", "expected"),
    [
        (EXPERT.format("10.up_proj"), None, "has no " + EXPERT.format("10.up_proj")),
        ("model.layers.1.mlp.gate.weight", None, "has no model.layers.1.mlp.gate.weight"),
        (EXPERT.format("7.down_proj"), torch.ones(24, 64), r"7.down_proj.weight as .*\[24, 64\]"),
        ("model.layers.1.mlp.experts.down_proj", torch.ones(12, 64, 24), "would not use"),
        ("model.layers.1.mlp.shared_expert.up_proj.weight", torch.ones(1), "shared_expert"),
    ],
)
def test_a_tensor_that_is_missing_or_amiss_is_named(folder, original, name, tensor, expected):
    weights = load_file(original / "model.safetensors") | {name: tensor}
    save_file({k: v for k, v in weights.items() if v is not None}, folder / "model.safetensors")
    with pytest.raises(ConfigError, match=expected):
        titanlite.load_model(folder)


def test_the_configs_keys_must_agree_and_its_balancing_weight_is_not_taken(original, log):
    source = open_pretrained(original)
    config, shape = adopt(warm(original, "--model.name qwen3 --model.n_experts 12"), source)
    assert adopt(config, source) == (config, shape)
    assert model_shape(config.model).parameters == shape.parameters
    assert config.model.balance_weight != 0.02
    assert "router_aux_loss_coef = 0.02" in log.text and "It is not used" in log.text
    for key in ("n_experts 16", "experts_per_token 2", "no-renormalize_top_k", "dense_layers 0"):
        with pytest.raises(ConfigError, match="Remove the key"):
            adopt(warm(original, f"--model.{key}"), source)


def test_a_published_config_is_its_flavor(tmp_path):
    """These are the values of Qwen/Qwen3-30B-A3B-Base that differ from the class's own."""
    table = {"model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128}
    table |= {"rope_theta": 1e6, "norm_topk_prob": True}
    (tmp_path / "config.json").write_text(json.dumps(table))
    job = warm(tmp_path, "--training.dataset", token_file(tmp_path))
    config, shape = adopt(job, open_pretrained(tmp_path))
    assert (config.model.name, config.model.flavor) == ("qwen3", "30B-A3B")
    flavor = model_shape(load_config(["--model.name=qwen3", "--model.flavor=30B-A3B"]).model)
    assert shape == dataclasses.replace(flavor, rope_original_length=32768)
    # The shipped config names the flavor, and no layer uses this width.
    edit_json(tmp_path / "config.json", intermediate_size=5472)
    job = job.replace({"model.name": "qwen3", "model.flavor": "30B-A3B"})
    assert adopt(job, open_pretrained(tmp_path))[1].parameters == flavor.parameters


def test_added_layers_are_exported_with_their_experts(tmp_path):
    save_reference(source := tmp_path / "model", "mixture with all")
    edit_json(source / "config.json", use_sliding_window=False)
    job = "--model.n_layers 5 --checkpoint.initial_load_fresh 'layers.4.*' --checkpoint.enable"
    flags = "--checkpoint.last_save_in_hf --training.dataset", (tokens := token_file(tmp_path))
    with trained(warm(source, job, *flags, "--job.dump_folder", tmp_path / "run")) as trainer:
        ours = logits(trainer, rows(tokens))
    theirs = load_reference(tmp_path / "run/checkpoint/hf-1")(rows(tokens)).logits
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


FROM_SCRATCH = "--model.n_experts 12 --model.experts_per_token 3 --model.expert_dim 24"


@pytest.mark.parametrize("flags", ["", "--model.no-renormalize_top_k --model.dense_layers 0"])
def test_a_model_from_scratch_exports(tmp_path, capsys, monkeypatch, flags):
    monkeypatch.setattr("titanlite.huggingface.export.SHARD_BYTES", 200_000)
    trainer = train(run := tmp_path / "run", "--model.name qwen3", FROM_SCRATCH, flags)
    command(capsys, "export", run, out := tmp_path / "out")
    ids, model = rows(token_file(tmp_path)), load_reference(out)
    assert type(model).__name__ == "Qwen3MoeForCausalLM"
    text = "cafe\u0301 12345"  # Qwen's own tokenizer class would normalize it
    assert AutoTokenizer.from_pretrained(out)(text).input_ids == list(text.encode())
    assert json.loads((out / "config.json").read_text())["num_experts"] == 12
    torch.testing.assert_close(logits(trainer, ids), model(ids).logits, atol=1e-4, rtol=0)
    assert torch.equal(our_logits(out, ids), our_logits(run, ids))


def test_a_mixture_that_no_class_computes_is_refused_before_it_trains(tmp_path, capsys):
    flags = f"train {FROM_SCRATCH} --checkpoint.enable --checkpoint.last_save_in_hf"
    message = refused(capsys, *flags.split(), "--job.dump_folder", tmp_path)
    assert "model.n_experts and model.qk_norm, which a Qwen3MoeForCausalLM cannot" in message


def test_greedy_text_and_the_score_are_transformers(original, tmp_path, capsys):
    options = ("--prompt", "def main", "--temperature", 0, "--max-new-tokens", 12)
    expected = reference_text(original, "def main", 12)
    assert command(capsys, "generate", original, *options) == expected + "\n"
    tokens = token_file(tmp_path, count=4 * SEQ_LEN + 1)
    data = ("--validation.dataset", tokens, "--validation.seq_len", SEQ_LEN)
    loss = float(command(capsys, "evaluate", original, *data).split()[1].rstrip(","))
    assert loss == pytest.approx(reference_loss(load_reference(original), rows(tokens)), abs=1e-4)


def test_a_model_loaded_in_bfloat16_keeps_its_routers_as_training_does(original):
    loaded = dict(titanlite.load_model(original, dtype=torch.bfloat16).named_parameters())
    exact = load_file(original / "model.safetensors")["model.layers.2.mlp.gate.weight"]
    assert torch.equal(loaded["layers.2.feed_forward.router.weight"], exact)
    assert all((each.dtype == torch.float32) == ("router" in n) for n, each in loaded.items())
    with pytest.raises(ConfigError, match=r"does not take torch\.float64"):
        titanlite.load_model(original, dtype=torch.float64)


EP, TP, CP, PP = (
    f"--parallelism.{each}_parallel_degree" for each in ("expert", "tensor", "context", "pipeline")
)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="expert parallelism needs it")
@pytest.mark.parametrize(
    ("ranks", "saving", "layouts"),
    [
        (2, {"max_shard_size": "200KB"}, [f"{EP} 2"]),
        pytest.param(
            4, FUSED, ["", f"{EP} 2 {TP} 2", f"{EP} 4 {CP} 2", f"{EP} 2 {PP} 2"],
            marks=pytest.mark.slow,
        ),
    ],
)  # fmt: skip
def test_load_sample_evaluate_and_export_in_any_layout(
    tmp_path, monkeypatch, ranks, saving, layouts
):
    model = save_reference(source := tmp_path / "model", "mixture", **saving)
    tokens = token_file(tmp_path, count=5 * SEQ_LEN + 1)
    for name in ("SAMPLE_TOKENS", "KEPT_PARAMETERS"):  # in_layouts sets them
        monkeypatch.setattr(generation, name, getattr(generation, name))
    [(_, texts, _)] = in_layouts(source, tokens, tmp_path / "alone", [""])
    results = run_ranks(ranks, in_layouts, source, tokens, tmp_path, layouts)
    for index, flags in enumerate(layouts):
        loss, _, (score, _) = results[0][index]
        assert loss == pytest.approx(reference_loss(model, rows(tokens)), abs=1e-5), flags
        assert score == pytest.approx(reference_loss(model, rows(tokens, 5)), abs=1e-5), flags
        assert [each[index][1] for each in results] == [texts] * ranks, flags
        exported = load_reference(tmp_path / str(index) / "checkpoint/hf-1").state_dict()
        torch.testing.assert_close(exported, model.state_dict(), atol=0, rtol=0)
