import json
import shutil

import pytest
import torch
from harness import metrics, token_file
from hf_jobs import SEQ_LEN, in_layouts, rows, source_text, train, trained, warm
from hf_models import (
    KINDS,
    command,
    edit_json,
    load_reference,
    reference_loss,
    reference_text,
    save_reference,
)
from safetensors.torch import load_file, save_file

from titanlite.config import model_shape
from titanlite.data import load_tokenizer
from titanlite.errors import ConfigError
from titanlite.huggingface.adoption import adopt
from titanlite.huggingface.pretrained import open_pretrained
from titanlite.parallel.spawn import run_ranks

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    save_reference(folder := tmp_path_factory.mktemp("llama"), "llama3")
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def first_loss(source, tokens, *flags):
    run = tokens.with_name("run")
    with trained(warm(source, "--training.dataset", tokens, "--job.dump_folder", run, *flags)):
        return metrics(run)[1]


@pytest.mark.parametrize("kind", KINDS)
def test_the_first_loss_is_transformers(tmp_path, kind):
    stored = {"qwen2": {"dtype": torch.bfloat16}, "llama2": {"max_shard_size": "50KB"}}.get(
        kind, {}
    )
    model, tokens = (
        save_reference(tmp_path / "model", kind, tokenizer=False, **stored),
        token_file(tmp_path),
    )
    assert first_loss(tmp_path / "model", tokens) == pytest.approx(
        reference_loss(model, rows(tokens)), abs=1e-5
    )


def test_transformers_4s_rope_keys_and_a_bom(folder):
    table = json.loads((folder / "config.json").read_text())
    shape, rope = open_pretrained(folder).shape, table.pop("rope_parameters")
    table |= {
        "rope_theta": rope.pop("rope_theta"),
        "rope_scaling": {"type": rope.pop("rope_type"), **rope},
    }
    (folder / "config.json").write_text(
        json.dumps(table, indent=1), encoding="utf-8-sig", newline="\r\n"
    )
    assert open_pretrained(folder).shape == shape
    assert (shape.rope_theta, shape.rope_scaling_factor, shape.rope_original_length) == (5e4, 4, 24)


def test_untying_starts_the_head_from_the_embedding(tmp_path, log):
    model, tokens = save_reference(tmp_path / "model", "qwen3"), token_file(tmp_path)
    loss = first_loss(tmp_path / "model", tokens, "--model.no-tie_embeddings")
    assert loss == pytest.approx(reference_loss(model, rows(tokens)), abs=1e-5)
    assert "model.tie_embeddings = false replaces the true of" in log.text


def test_rope_may_be_changed(folder, tmp_path):
    loss = first_loss(
        folder,
        tokens := token_file(tmp_path),
        "--model.rope_theta 100 --model.rope_scaling_factor 1",
    )
    edit_json(folder / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 100.0})
    assert loss == pytest.approx(reference_loss(load_reference(folder), rows(tokens)), abs=1e-5)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"model_type": "mistral"}, 'model_type = "mistral"'),
        ({"model_type": ["llama"]}, "model_type"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, 'hidden_act = "gelu"'),
        ({"architectures": ["Own"], "auto_map": {"AutoModelForCausalLM": "m.Own"}}, '["Own"]'),
        ({"is_causal": False}, "is_causal = false"),
        ({"model_type": "qwen3", "layer_types": ["sliding_attention"] * 4}, "use_sliding_window"),
        ({"model_type": "qwen2", "layer_types": ["linear_attention"] * 4}, "linear_attention"),
        ({"rope_scaling": {"type": "longrope", "factor": 4}}, '"longrope"'),
        ({"rope_scaling": "linear"}, "rope_scaling"),
        ({"rope_scaling": {"full_attention": {}, "sliding_attention": None}}, "between layers"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"hidden_size": 10**30}, "The limit is 1,000,000"),
        ({"head_dim": 7}, "head_dim = 7"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "factor: field required"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"hidden_size": None}, "hidden_size: field required"),
        ({"num_hidden_layers": -1}, "num_hidden_layers"),
        ({"num_key_value_heads": 3}, "num_key_value_heads = 3"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(folder, changes, expected):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ConfigError) as caught:
        open_pretrained(folder)
    assert expected in str(caught.value) and "config.json" in str(caught.value)


def _edit_weights(change):
    def edit(folder):
        change(weights := load_file(folder / "model.safetensors"))
        save_file({name: each.clone() for name, each in weights.items()}, folder / "new")
        (folder / "new").replace(folder / "model.safetensors")

    return edit


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (
            _edit_weights(lambda w: w.pop("model.layers.1.self_attn.k_proj.weight")),
            "no model.layers.1.self_attn.k_proj",
        ),
        (
            _edit_weights(
                lambda w: w.update({"model.layers.0.self_attn.o_proj.bias": torch.ones(64)})
            ),
            "o_proj.bias",
        ),
        (
            _edit_weights(lambda w: w.update({"model.norm.weight": torch.ones(64).char()})),
            "torch.int8",
        ),
        (lambda f: edit_json(f / "config.json", num_hidden_layers=3), "model.layers.3."),
        (_edit_weights(lambda w: w.pop("lm_head.weight")), "has no lm_head.weight"),
        (lambda f: (f / "model.safetensors").unlink(), "has no model.safetensors, "),
        (lambda f: (f / "config.json").rename(f / "adapter_config.json"), "PEFT adapter"),
        (
            lambda f: edit_json(f / "config.json", intermediate_size=64),
            r"\[96, 64\], and config.json calls",
        ),
        (
            lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"),
            "pytorch_model.bin (is damaged|cannot be read)",
        ),
        (
            lambda f: (f / "model.safetensors").write_text("version https://git-lfs"),
            "safetensors cannot be read",
        ),
        (lambda f: (f / "config.json").write_text("{"), "config.json cannot be read as JSON"),
        (lambda f: (f / "config.json").unlink(), "has no config.json and no checkpoint"),
        (shutil.rmtree, "does not exist"),
    ],
)
def test_files_that_do_not_make_the_model(folder, tmp_path, damage, expected):
    damage(folder)
    with pytest.raises(ConfigError, match=expected):
        first_loss(folder, token_file(tmp_path))


def test_harmless_extra_tensors(tmp_path):
    model, tokens = save_reference(tmp_path / "model", "qwen2"), token_file(tmp_path)
    extras = {
        "lm_head.weight": model.lm_head.weight,
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4),
    }
    _edit_weights(lambda weights: weights.update(extras))(tmp_path / "model")
    assert first_loss(tmp_path / "model", tokens) == pytest.approx(
        reference_loss(model, rows(tokens)), abs=1e-5
    )


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--model.dim 128", "model.dim = 128, but .* has 64. Remove the key."),
        ("--model.tie_embeddings", "model.tie_embeddings = true"),
        ("--model.name qwen3", 'model.name = "qwen3", but .* is a llama3 model'),
        ("--model.flavor 8B", 'model.flavor = "8B" do not have the shape'),
    ],
)
def test_conflicting_keys(original, flags, expected):
    with pytest.raises(ConfigError, match=expected):
        adopt(warm(original, flags), open_pretrained(original))


def test_an_adopted_config_can_be_used_again(original):
    config, shape = adopt(warm(original, "--model.dim 64"), source := open_pretrained(original))
    assert adopt(config, source) == (config, shape)
    assert model_shape(config.model).parameters == shape.parameters
    assert config.model.tokenizer_path == str(original)


def test_a_flavor_that_matches_is_accepted_and_no_weight_is_read(tmp_path):
    settings = {
        "model_type": "qwen3",
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
    }
    settings |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 151936}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    for flags in ("", "--model.name qwen3 --model.flavor 8b"):
        config, shape = adopt(
            warm(tmp_path, flags, "--training.dataset", token_file(tmp_path)),
            open_pretrained(tmp_path),
        )
        assert (config.model.name, config.model.flavor, shape.parameters) == (
            "qwen3",
            "8B",
            8_190_735_360,
        )


def test_the_tokenizer_must_be_the_models(folder, tmp_path):
    assert adopt(
        warm(folder, "--model.tokenizer_path bytes"), open_pretrained(folder)
    )  # equal ids, in another form
    table = json.loads((folder / "tokenizer.json").read_text())
    edit_json(
        folder / "tokenizer.json",
        model=table["model"] | {"vocab": table["model"]["vocab"] | {"e": 0, "Ā": 101}},
    )
    with pytest.raises(ConfigError, match="gives other ids"):
        adopt(warm(folder, "--model.tokenizer_path bytes"), open_pretrained(folder))
    (folder / "tokenizer.json").unlink()
    with pytest.raises(ConfigError, match="has no tokenizer"):
        adopt(warm(folder), open_pretrained(folder))


def test_a_checkpoint_brings_its_family_and_shape(tmp_path):
    train(tmp_path, "--model.name qwen2 --training.dataset", tokens := token_file(tmp_path))
    config, shape = adopt(warm(tmp_path, "--training.dataset", tokens), open_pretrained(tmp_path))
    assert (config.model.name, shape.dim, shape.qkv_bias) == ("qwen2", 64, True)


TP, CP, PP = (
    f"--parallelism.{each}_parallel_degree 2 " for each in ("tensor", "context", "pipeline")
)
COMPILE = "--compile.enable --compile.backend aot_eager "
FLOAT8 = "--float8.enable --float8.enable_fsdp_float8_all_gather --float8.precompute_float8_dynamic_scale_for_fsdp "


@pytest.mark.parametrize(
    ("kind", "layouts"),
    [
        ("llama with biases", [TP + FLOAT8, PP + CP]),
        pytest.param("qwen2 with windows", [CP + TP, CP + COMPILE], marks=pytest.mark.slow),
        pytest.param("qwen3 with all", [TP + COMPILE, FLOAT8], marks=pytest.mark.slow),
        pytest.param(
            "qwen2",
            ["", TP, CP + TP, "--parallelism.data_parallel_replicate_degree 2"],
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "qwen3", [TP, TP + "--training.enable_cpu_offload", FLOAT8], marks=pytest.mark.slow
        ),
        pytest.param(
            "llama2",
            [
                PP + TP + "--parallelism.pipeline_parallel_schedule Interleaved1F1B",
                PP + "--parallelism.pipeline_parallel_schedule ZBVZeroBubble",
                TP + COMPILE,
            ],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_load_sample_evaluate_and_export_in_any_layout(tmp_path, kind, layouts):
    model, tokens = (
        save_reference(source := tmp_path / "model", kind),
        token_file(tmp_path, count=5 * SEQ_LEN + 1),
    )
    [(_, texts, _)] = run_ranks(1, in_layouts, source, tokens, tmp_path / "alone", [""])[0]
    assert len(set(texts)) == 3 and all(each.startswith("def") for each in texts)
    ranks = run_ranks(4, in_layouts, source, tokens, tmp_path, layouts)
    for index, flags in enumerate(layouts):
        loss, _, (score, count) = ranks[0][index]
        tolerance = 0.05 if "float8" in flags else 1e-5
        assert loss == pytest.approx(reference_loss(model, rows(tokens)), abs=tolerance), flags
        assert (score, count) == (
            pytest.approx(reference_loss(model, rows(tokens, 5)), abs=tolerance),
            5 * SEQ_LEN,
        )
        assert [each[index][1] for each in ranks] == [texts] * 4, flags
        exported = load_reference(tmp_path / str(index) / "checkpoint/hf-1")
        assert torch.equal(exported(rows(tokens)).logits, model(rows(tokens)).logits), flags


@pytest.mark.slow
@pytest.mark.parametrize("from_checkpoint", [False, True])
def test_the_embedding_grows_alike_in_any_layout(tmp_path, from_checkpoint):
    model, tokens = save_reference(source := tmp_path / "model", "qwen3"), token_file(tmp_path, 999)
    if from_checkpoint:
        first_loss(source, tokens, "--checkpoint.enable --optimizer.lr 0")
        source = tmp_path / "run"
    mean = model.lm_head.weight.mean(0)
    model.resize_token_embeddings(336, mean_resizing=False).weight.data[320:] = mean
    larger = shutil.copytree(tmp_path / "model", tmp_path / "larger")
    edit_json(larger / "tokenizer_config.json", extra_special_tokens=[f"<{n}>" for n in range(74)])
    layouts = ["", TP, PP + TP + "--model.no-tie_embeddings"]
    layouts = [f"{each} --model.tokenizer_path {larger}" for each in layouts]
    for index, (loss, _, _) in enumerate(
        run_ranks(4, in_layouts, source, tokens, tmp_path, layouts)[0]
    ):
        assert loss == pytest.approx(reference_loss(model, rows(tokens)), abs=1e-5)
        exported = load_reference(tmp_path / str(index) / "checkpoint/hf-1")
        torch.testing.assert_close(exported.state_dict(), model.state_dict())


@pytest.mark.slow
def test_a_real_model_from_the_hub(tmp_path, capsys):
    model, tokenizer = load_reference(SMOL), load_tokenizer(SMOL)
    (text := tmp_path / "text.txt").write_text(source_text()[:3000])
    ids = torch.tensor(tokenizer.encode(text.read_text())).unfold(0, SEQ_LEN + 1, SEQ_LEN)[:4]
    loss = first_loss(
        SMOL, text, "--checkpoint.enable --checkpoint.last_save_in_hf --optimizer.lr 0"
    )
    assert loss == pytest.approx(reference_loss(model, ids), abs=1e-4)
    expected = reference_text(SMOL, "The capital of France", 24)
    for source in (SMOL, tmp_path / "run"):
        options = ("--prompt", "The capital of France", "--temperature", 0, "--max-new-tokens", 24)
        assert command(capsys, "generate", source, *options) == expected + "\n"
    assert reference_text(tmp_path / "run/checkpoint/hf-1", "The capital of France", 24) == expected
