"""What goes in comes out: an export differs from its source only in what the run changed."""

import json
import shutil

import pytest
import torch
from harness import token_file
from hf_jobs import rows, trained, warm
from hf_models import edit_json, load_reference, save_reference
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from titanlite.checkpoint.store import find_checkpoint
from titanlite.errors import ConfigError
from titanlite.huggingface.adoption import adopt
from titanlite.huggingface.export import export
from titanlite.huggingface.loading import load_model
from titanlite.huggingface.pretrained import open_pretrained

CHAT, TEXT = [{"role": "user", "content": "hi"}], "a<turn>b<|endoftext|> c"
TEMPLATES = {"default": "<turn>{{ messages[0].content }}", "tool_use": "{{ messages[0].role }}!"}


def publish(folder, kind, templates=TEMPLATES, **saving):
    """A model with all that surrounds a published one."""
    model = save_reference(folder, kind)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"bos_token": "<turn>", "pad_token": "<pad>"})
    tokenizer.chat_template, tokenizer.model_max_length = templates, 777
    tokenizer.save_pretrained(folder, **saving)
    values = {"pad_token_id": 258, "eos_token_id": [256, 257], "initializer_range": 0.04}
    edit_json(folder / "config.json", **values, max_position_embeddings=256, lab={"notes": "é"})
    edit_json(folder / "generation_config.json", **values, do_sample=True, temperature=0.6)
    return model


def continued(source, run, *flags):
    """The export of one step at a rate of 0."""
    job = "--optimizer.lr 0 --validation.generate_samples 0 --checkpoint.enable --training.dataset"
    with trained(warm(source, job, token_file(run.parent, 999), "--job.dump_folder", run, *flags)):
        export(find_checkpoint(run), out := run.with_name(f"{run.name}-out"), "float32")
    return out


def surroundings(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    templates = tokenizer.chat_template if isinstance(tokenizer.chat_template, dict) else [None]
    has_own = (folder / "generation_config.json").exists()
    return {
        "config": AutoConfig.from_pretrained(folder).to_dict() | {"_name_or_path": None},
        "generation": has_own and GenerationConfig.from_pretrained(folder).to_dict(),
        "ids": tokenizer(TEXT).input_ids,
        "tokens": (tokenizer.get_vocab(), tokenizer.special_tokens_map, tokenizer.model_max_length),
        "chats": {
            n: tokenizer.apply_chat_template(CHAT, chat_template=n).input_ids for n in templates
        },
    }


@pytest.mark.parametrize(
    ("kind", "saving"),
    [
        ("llama with biases", {}),
        ("qwen2 with windows", {"templates": TEMPLATES["default"]}),
        ("qwen3 with all", {"save_jinja_files": False}),
    ],
)
def test_an_export_equals_its_source_after_the_source_is_gone(tmp_path, kind, saving):
    model = publish(source := tmp_path / "source", kind, **saving)
    if kind.startswith("llama"):  # an old model, which has its generation settings in config.json
        (source / "generation_config.json").unlink()
    before, first = surroundings(source), continued(source, run := tmp_path / "run")
    shutil.rmtree(source), shutil.rmtree(first)
    resumed = continued(source, run, "--training.steps 2")
    for out in (resumed, continued(run, tmp_path / "next")):
        assert surroundings(out) == before
        ids = rows(tmp_path / "tokens.npy")
        assert torch.equal(load_reference(out)(ids).logits, model(ids).logits)


@pytest.mark.parametrize(
    ("kind", "flags", "changed"),
    [
        ("qwen3", "--model.no-tie_embeddings", {"tie_word_embeddings"}),
        ("llama3", "--model.rope_theta 1e5", {"rope_parameters"}),
        ("qwen2 with windows", "--model.rope_scaling_factor 2", {"rope_parameters"}),
        ("qwen2 with windows", "--training.seq_len 300", {"max_position_embeddings"}),
        ("llama2", "--model.vocab_size 328", {"vocab_size"}),
        ("llama3", "--model.rope_scaling_factor 1", {"rope_parameters"}),
    ],
)
def test_only_what_the_run_changed_is_changed(tmp_path, kind, flags, changed):
    publish(source := tmp_path / "source", kind)
    out = continued(source, tmp_path / "run", flags)
    before, after = (surroundings(each)["config"] for each in (source, out))
    assert {key for key in before | after if before.get(key) != after.get(key)} == changed
    ids = rows(tmp_path / "tokens.npy")
    ours = load_model(tmp_path / "run")(ids, torch.arange(ids.shape[1]).expand_as(ids))
    torch.testing.assert_close(
        load_reference(out)(ids).logits.flatten(0, 1), ours, atol=1e-4, rtol=0
    )


def test_a_longer_context_outlives_a_later_run_on_short_sequences(tmp_path):
    publish(source := tmp_path / "source", "llama2")
    continued(source, tmp_path / "long", "--training.seq_len 300")
    out = continued(tmp_path / "long", tmp_path / "short")
    assert AutoConfig.from_pretrained(out).max_position_embeddings == 300


def larger_tokenizer(source, folder, count=70):
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.add_tokens(["café", *(f"<new{n}>" for n in range(count))])
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    return tokenizer


@pytest.mark.parametrize(("kind", "from_checkpoint"), [("llama3", False), ("qwen3", True)])
def test_a_grown_tokenizer_grows_the_embedding(tmp_path, log, kind, from_checkpoint):
    model = publish(source := tmp_path / "source", kind)
    tokenizer = larger_tokenizer(source, larger := tmp_path / "larger")
    if from_checkpoint:
        continued(source, source := tmp_path / "first")
    for steps in (1, 2):  # the second launch resumes
        shutil.rmtree(tmp_path / "run-out", ignore_errors=True)
        flags = "--training.steps", steps, "--model.tokenizer_path", larger
        out = continued(source, tmp_path / "run", *flags)
    assert log.text.count("The embedding grows from 320 to 336 rows") == 1
    grown = load_reference(out)
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        old, new = model.state_dict()[name], grown.state_dict()[name]
        assert torch.equal(new[:320], old)
        torch.testing.assert_close(new[320:], old.mean(0).expand(16, -1))
    exported = AutoTokenizer.from_pretrained(out)
    assert (exported.get_vocab(), exported.chat_template) == (tokenizer.get_vocab(), TEMPLATES)
    assert grown.generation_config.eos_token_id == [256, 257, 330]


def test_refusals_about_the_vocabulary_give_advice_that_works(tmp_path):
    publish(source := tmp_path / "source", "llama2")
    larger_tokenizer(source, larger := tmp_path / "larger")

    def size(*flags):
        config = warm(source, "--model.tokenizer_path", larger, *flags)
        return adopt(config, open_pretrained(source))[1].vocab_size

    with pytest.raises(ConfigError, match="Set it to at least 331, or remove it"):
        size("--model.vocab_size 320")
    assert (size(), size("--model.vocab_size 331"), size("--model.vocab_size 384")) == (
        336,
        331,
        384,
    )
    with pytest.raises(ConfigError, match="grows only in a new run"):
        size("--model.vocab_size 331 --checkpoint.no-initial_load_model_only")
    table = json.loads((larger / "tokenizer.json").read_text())
    vocabulary = table["model"]["vocab"]
    vocabulary["Q"], vocabulary["Z"] = vocabulary["Z"], vocabulary["Q"]
    edit_json(larger / "tokenizer.json", **table)
    with pytest.raises(ConfigError, match="gives other ids"):
        size()
    (source / "tokenizer_config.json").write_text("{")  # naming another is the way out of this
    assert size() == 336


def test_dynamic_rope_is_refused_only_past_the_models_length(tmp_path):
    save_reference(tmp_path, "llama2")
    scaling = {"rope_type": "dynamic", "factor": 2.0}
    edit_json(tmp_path / "config.json", rope_parameters=scaling, max_position_embeddings=32)
    for flags in ("", "--training.seq_len 64 --model.rope_scaling_factor 1"):
        adopt(warm(tmp_path, flags), open_pretrained(tmp_path))
    with pytest.raises(ConfigError, match="up to its own length of 32"):
        adopt(warm(tmp_path, "--training.seq_len 33"), open_pretrained(tmp_path))
