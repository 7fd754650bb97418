"""A folder that transformers loads gives the same logits here, however and wherever it was saved."""

import http.server
import json
import random
import shutil
import threading

import pytest
import torch
import transformers
from hf_models import KINDS, OPTIONS, edit_json, save_reference
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from titanlite.data import load_tokenizer
from titanlite.errors import ConfigError
from titanlite.huggingface.config_json import shape_from_json, shape_to_json
from titanlite.huggingface.loading import load_model
from titanlite.huggingface.pretrained import open_pretrained
from titanlite.models.rope import rope_tables

IDS = torch.randint(320, (2, 40), generator=torch.Generator().manual_seed(0))
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@torch.no_grad()
def assert_same_logits(location, reference):
    ours = load_model(location)(IDS, torch.arange(40).expand_as(IDS)).unflatten(0, IDS.shape)
    torch.testing.assert_close(ours, reference(IDS).logits, atol=1e-4, rtol=0)


def theirs(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return (folder := tmp_path_factory.mktemp("tied")), save_reference(folder, "qwen2")


@pytest.fixture
def folder(tied, tmp_path):
    return shutil.copytree(tied[0], tmp_path / "model")


@pytest.mark.parametrize("kind", KINDS | OPTIONS)
def test_load_model_gives_transformers_logits(tmp_path, kind):
    assert_same_logits(tmp_path, save_reference(tmp_path, kind, tokenizer=False))


def test_rope_is_transformers_for_random_settings():
    rng, positions = random.Random(0), torch.arange(60)[None]
    for _ in range(150):
        kind = rng.choice(["default", "linear", "dynamic", "llama3", "yarn", "yarn"])
        rope = {rng.choice(["type", "rope_type"]): kind, "factor": rng.choice([1.0, 2.5, 32.0])}
        optional = {"original_max_position_embeddings": rng.choice([8, 64, 500])}
        if kind == "llama3":
            rope |= {"low_freq_factor": 1.0, "high_freq_factor": rng.choice([2.0, 4.0])}
        if kind == "yarn":
            optional |= {"beta_fast": rng.choice([8, 2.0, None]), "beta_slow": 2, "truncate": False}
            optional |= {
                "mscale": 0.7,
                "mscale_all_dim": 1.3,
                "attention_factor": 0.9,
                "factor": None,
            }
        rope |= {key: value for key, value in optional.items() if rng.random() < 0.5}
        table = {
            "model_type": "llama",
            "head_dim": rng.choice([8, 64]),
            "max_position_embeddings": 512,
        }
        rng.choice([rope, table])["rope_theta"] = rng.choice([100.0, 1e6])
        if rng.random() < 0.2:
            table["original_max_position_embeddings"] = 32
        table[rng.choice(["rope_scaling", "rope_parameters"])] = rope
        shape = shape_from_json(table, "config.json")
        for each in (table, shape_to_json(shape)):
            config = transformers.LlamaConfig.from_dict(json.loads(json.dumps(each)))
            rotary = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(config)
            for got, expected in zip(
                rope_tables(shape, positions), rotary(torch.ones(1), positions), strict=True
            ):
                torch.testing.assert_close(
                    got[:, :, 0].repeat(1, 1, 2), expected, atol=3e-5, rtol=0, msg=str(each)
                )


def resave(folder, change, name="model.safetensors", **options):
    weights = {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    (save_file if name.endswith("tensors") else torch.save)(
        change(weights), folder / name, **options
    )


def bin_shards(folder):
    weights = load_file(folder / "model.safetensors")
    places = {key: f"pytorch_model-{n % 2}.bin" for n, key in enumerate(weights)}
    for file in set(places.values()):
        torch.save(
            {key: weights[key].half() for key in places if places[key] == file}, folder / file
        )
    (folder / "model.safetensors").unlink()
    (folder / "pytorch_model.bin.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": places})
    )


def config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def saved_as(change, name="model.safetensors", **options):
    return lambda folder: resave(folder, change, name, **options)


def renamed(rename):
    return saved_as(lambda weights: {rename(key): each for key, each in weights.items()})


SAVED = {
    "tied, as the head": renamed(lambda key: HEAD if key == EMBEDDING else key),
    "tied, but two matrices": saved_as(lambda w: w | {HEAD: w[EMBEDDING].flip(0)}),
    "the base model": renamed(lambda key: key.removeprefix("model.")),
    "inside another model": renamed(lambda key: f"model.{key}"),
    "with a value head": saved_as(lambda w: w | {"v_head.summary.weight": torch.ones(1, 64)}),
    "bin": saved_as(lambda w: w | {HEAD: w[EMBEDDING]}, "pytorch_model.bin"),
    "old bin": saved_as(dict, "pytorch_model.bin", _use_new_zipfile_serialization=False),
    "bin shards": bin_shards,
    "a stale bin": lambda folder: torch.save({}, folder / "pytorch_model.bin"),
    "a named file": lambda f: (
        resave(f, dict, "w.safetensors"),
        config(transformers_weights="w.safetensors")(f),
    ),
    "under FSDP's name": config(architectures=["FSDPQwen2ForCausalLM"]),
    "with keys that its class ignores": config(
        attention_bias=True, mlp_bias=True, sliding_window=2
    ),
    "with dropout": config(attention_dropout=0.5),
    "with windows in no layer": config(use_sliding_window=True, sliding_window=2, layer_types=None),
    "with windows in every layer": config(
        use_sliding_window=True, sliding_window=1, layer_types=None, max_window_layers=0
    ),
}


@pytest.mark.parametrize("how", SAVED)
def test_folders_as_tools_save_them(folder, how):
    SAVED[how](folder)
    assert_same_logits(folder, theirs(folder))


def test_the_names_of_a_compiled_and_wrapped_model(folder, tied):
    renamed(
        lambda key: "module._orig_mod." + key.replace(".mlp.", "._checkpoint_wrapped_module.mlp.")
    )(folder)
    assert_same_logits(folder, tied[1])


def test_what_is_left_out_or_untied_is_said(folder, log):
    SAVED["tied, but two matrices"](folder), SAVED["with a value head"](folder)
    assert not load_model(folder).shape.tie_embeddings
    assert "left untied" in log.text and "Leaving out v_head.summary.weight" in log.text


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return type(self.path).touch, (self.path,)


def test_a_bin_file_runs_no_code_and_an_index_stays_in_its_folder(folder, tied):
    resave(folder, lambda weights: weights | {"x": Touch(folder / "ran")}, "pytorch_model.bin")
    with pytest.raises(ConfigError, match="objects other than tensors"):
        load_model(folder)
    assert not (folder / "ran").exists()
    for file, expected in (
        (f"{tied[0]}/model.safetensors", "outside"),
        ("a.safetensors", "lacks a."),
    ):
        (folder / "model.safetensors.index.json").write_text(
            json.dumps({"weight_map": {HEAD: file}})
        )
        with pytest.raises(ConfigError, match=expected):
            load_model(folder)


def test_a_folder_at_a_url(folder, tied):
    import fsspec

    store, url = fsspec.filesystem("memory"), f"memory://{folder.parent.name}/model"
    store.put(str(folder), url, recursive=True)
    assert_same_logits(url, tied[1])
    assert open_pretrained(url).tokenizer().fingerprint == load_tokenizer(str(folder)).fingerprint
    SAVED["tied, but two matrices"](folder)
    store.put_file(str(folder / "model.safetensors"), f"{url}/model.safetensors")
    assert_same_logits(url, theirs(folder))  # and not the copy that was downloaded before
    store.rm(url, recursive=True)
    with pytest.raises(ConfigError, match=r"no config\.json and no checkpoint"):
        load_model(url)


@pytest.fixture
def mirror(folder, tmp_path, monkeypatch):
    """It serves someone/tiny's files from `folder`, lists nothing, and gives no reason for a 404."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.removeprefix("/someone/tiny/resolve/main/")
            found = name != self.path and (folder / name).is_file()
            body = (folder / name).read_bytes() if found else b""
            self.send_response(server.faults.get(name) or (200 if found else 404))
            self.send_header("Content-Length", len(body))
            if found:
                self.send_header("ETag", f"{abs(hash(body)):x}")
                self.send_header("X-Repo-Commit", f"{abs(hash(folder)):040x}")
            self.end_headers()
            if self.command == "GET":
                server.sent.append(name)
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.sent, server.faults, url = [], {}, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield server
        server.shutdown()


def test_a_mirror_that_lists_nothing_and_then_its_cached_files(mirror, folder, tied, log):
    expected = load_tokenizer(str(folder)).fingerprint
    assert open_pretrained("someone/tiny").tokenizer().fingerprint == expected
    assert "model.safetensors" not in mirror.sent
    assert_same_logits("someone/tiny", tied[1])
    with pytest.raises(ConfigError, match='"someone/typo" does not exist'):
        open_pretrained("someone/typo")
    mirror.faults, mirror.sent = {"config.json": 403}, []
    assert_same_logits("someone/tiny", tied[1])
    assert load_tokenizer("someone/tiny").fingerprint == expected
    assert "Using the cached files" in log.text and not mirror.sent


def test_a_file_that_the_hub_fails_to_send_is_not_taken_for_absent(mirror):
    mirror.faults = {"tokenizer_config.json": 403}
    with pytest.raises(ConfigError, match="did not supply it"):
        load_tokenizer("someone/tiny")
