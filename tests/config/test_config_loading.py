import importlib.util
import json
import sys

import pytest
import tomli
from config_files import load, refusal, value
from harness import ROOT, titanlite

from titanlite.cli import COMMANDS, main
from titanlite.config import Config, load_config, to_toml
from titanlite.config.limits import LIMITS
from titanlite.config.loading import shipped_configs
from titanlite.config.reference import flags_help
from titanlite.config.schema import FIELDS
from titanlite.errors import ConfigError

CLEAN = '[model]\nname = "qwen3"\nflavor = "8B"\n\n[training]\nseq_len = 512\n\n[compile]\nenable = true\n'


def test_a_flag_beats_the_file_which_beats_the_default(tmp_path):
    config = load(tmp_path, "[training]\nsteps = 7\nseq_len = 64", "--training.steps 9")
    assert (config.training.steps, config.training.seq_len, config.training.local_batch_size) == (
        9,
        64,
        8,
    )


@pytest.mark.parametrize(
    ("flags", "key", "expected"),
    [
        ("--compile.enable", "compile.enable", True),
        ("--compile.enable true --training.steps 1", "compile.enable", True),
        ("--checkpoint.enable false", "checkpoint.enable", False),
        ("--checkpoint.enable=False", "checkpoint.enable", False),
        ("--checkpoint.no-enable", "checkpoint.enable", False),
        ("--metrics.no_enable-tensorboard", "metrics.enable_tensorboard", False),
        ("--lr-scheduler.warmup-steps=3", "lr_scheduler.warmup_steps", 3),
        ("--training.steps 1 --training.steps 2", "training.steps", 2),
        ("--training.global_batch_size -1", "training.global_batch_size", -1),
        ("--training.max_norm 0.5", "training.max_norm", 0.5),
        ("--optimizer.lr 3e-4", "optimizer.lr", 3e-4),
        ("--optimizer.name muon", "optimizer.name", "Muon"),
        ("--job.description 'a = b, [c]'", "job.description", "a = b, [c]"),
        ("--job.description=--odd", "job.description", "--odd"),
        ("--job.description 12", "job.description", "12"),
        ("--training.dataset '[ab]*.txt'", "training.dataset", "[ab]*.txt"),
        ("--compile.components loss,model", "compile.components", ["loss", "model"]),
        ("--compile.components loss model", "compile.components", ["loss", "model"]),
        ("""--compile.components '["loss"]'""", "compile.components", ["loss"]),
        ("--compile.components ''", "compile.components", []),
        ("--lr_scheduler.decay_ratio None", "lr_scheduler.decay_ratio", None),
        ("--lr_scheduler.decay_ratio ''", "lr_scheduler.decay_ratio", None),
    ],
)
def test_flag_forms(tmp_path, flags, key, expected):
    assert value(load(tmp_path, "lr_scheduler.decay_ratio = 0.5", flags), key) == expected


def test_sources_from_a_file_and_from_a_flag(tmp_path):
    in_file = load(
        tmp_path, '[[data.sources]]\npath = "a"\nweight = 3\n[[data.sources]]\npath = "b"'
    )
    as_flag = load(tmp_path, "", """--data.sources '[{path = "a", weight = 3}, {path = "b"}]'""")
    assert [(each.path, each.weight) for each in in_file.data.sources] == [("a", 3), ("b", 1)]
    assert as_flag == in_file


@pytest.mark.parametrize(
    "text",
    [
        b"\xef\xbb\xbf" + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  \n\n\t"),
        CLEAN.replace("[model]", "[Model]").replace("seq_len", "SEQ-LEN").replace("qwen3", "Qwen3"),
        CLEAN.replace("true", '"true"').replace("512", '"512"'),
        'model = {name = "qwen3", flavor = "8B"}\ntraining.seq_len = 512.0\ncompile.enable = true',
    ],
)
def test_a_file_as_people_save_it(tmp_path, text):
    assert load(tmp_path, text) == load(tmp_path, CLEAN)


def test_an_empty_file_is_pointed_out(tmp_path, log):
    assert load(tmp_path, "\n").training.steps == 10000
    assert "job.toml is empty" in log.text


def test_false_in_quotes_is_false(tmp_path):
    assert load(tmp_path, 'checkpoint.enable = "false"').checkpoint.enable is False


@pytest.mark.parametrize(
    ("text", "flags", "expected"),
    [
        (
            "training.stesp = 3",
            "",
            "training.stesp is not a config key. Did you mean training.steps?",
        ),
        ("training.lr = 1e-3", "", "Did you mean optimizer.lr?"),
        ("seq_len = 8", "", "training.seq_len"),
        ("", "--training.seq 8", "Did you mean training.seq_len?"),
        (
            'lr_scheduler.decay_type = "cosin"',
            "",
            "Did you mean cosine? Use linear, cosine or sqrt.",
        ),
        ('model.flavor = "80B"', "", 'model.flavor = "80B" is not a llama3 flavor'),
        ("training.steps = 0", "", "training.steps = 0 is not valid: it should be greater than 0."),
        ("training.steps = 1.5", "", "training.steps = 1.5 is not valid"),
        ("training.steps = true", "", "it is not a switch"),
        ("training.steps = [1]", "", "training.steps = [1] is not valid"),
        ("optimizer.lr = nan", "", "optimizer.lr = NaN is not valid"),
        ('compile.enable = "maybe"', "", 'compile.enable = "maybe" is not valid'),
        ("[[data.sources]]\nweight = 2", "", "data.sources.0.path"),
        ("[training\nsteps = 3", "", "job.toml cannot be read as TOML"),
        ("\ntraining.steps =\xa03", "", r"Correct the line 'training.steps =\xa03'."),
        (CLEAN.encode("utf-16"), "", "Save it as UTF-8."),
        ("", "--training.steps", "it is not a switch, and needs a value"),
        ("", "--training.steps 1 2", "--training.steps takes one value, and got 2"),
        ("", "--compile.no-enable=true", "cannot take a value"),
        ("", "--job.config_file llama3_8c", "Did you mean llama3_8b?"),
        (
            "parallelism.tensor_parallel_degree = 3",
            "--model.flavor 8B",
            "the model's 8 KV heads. Use 1, 2, 4 or 8.",
        ),
    ],
)
def test_bad_input_is_named(tmp_path, text, flags, expected):
    assert expected in refusal(tmp_path, text, flags)


def test_a_word_that_is_no_flag():
    with pytest.raises(ConfigError, match=r'"job\.toml" is not a flag'):
        load_config(["job.toml"])


def test_all_problems_are_reported_together(tmp_path):
    text = 'training.stesp = 3\noptimizer.lr = -1\nmodel.norm_type = "layernorm"\ncompile.components = ["lose"]'
    message = refusal(tmp_path, text, "--metrics.log_freq x")
    assert message.startswith("5 problems:")
    assert all(
        each in message
        for each in ("stesp", "optimizer.lr", "layernorm", "lose", "metrics.log_freq")
    )


def test_a_rejected_key_causes_no_second_complaint(tmp_path):
    assert refusal(tmp_path, 'model.name = "qwen4"\nmodel.flavor = "0.6B"').startswith(
        'model.name = "qwen4"'
    )


@pytest.mark.parametrize("key", FIELDS)
def test_no_value_ends_in_a_traceback(tmp_path, key):
    for written in ("[[1]]", "1979-05-27", '"?"', "-2"):
        try:
            config = load(tmp_path, f"{key} = {written}")
        except ConfigError as error:
            assert key in str(error)
        else:
            assert load(tmp_path, to_toml(config)) == config


@pytest.mark.parametrize("name", shipped_configs())
def test_shipped_configs_load_by_name_and_point_editors_at_the_schema(tmp_path, name):
    config, text = load_config(["--job.config_file", name]), shipped_configs()[name].read_text()
    assert to_toml(load(tmp_path, to_toml(config))) == to_toml(config)
    assert text.startswith("#:schema ./schema.json\n")
    schema = json.loads((ROOT / "train_configs/schema.json").read_text())
    for section, keys in tomli.loads(text).items():
        known = schema["$defs"][schema["properties"][section]["$ref"].rpartition("/")[2]]
        assert keys.keys() <= known["properties"].keys() and known["additionalProperties"] is False


@pytest.fixture
def script():
    spec = importlib.util.spec_from_file_location(
        "write_reference", ROOT / "scripts/write_reference.py"
    )
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_every_key_is_described_everywhere(script):
    keys = script.json_schema()["$defs"]["Float8"]["properties"]
    described = {name: each.get("description") for name, each in keys.items()}
    assert all(described.values()) and "recipe_name" in described
    usage, tables = flags_help(), script.reference_tables()
    for key, field in FIELDS.items():
        assert (
            field.description and f"--{key} (" in usage and f"| `{key.split('.')[1]}` |" in tables
        )


def test_the_reference_script_finds_and_mends_stale_files(script, tmp_path, monkeypatch):
    for folder in ("docs", "train_configs"):
        (tmp_path / folder).mkdir()
    page = tmp_path / "docs/configuration.md"
    page.write_text(f"Prose.\n{script.MARK}old tables")
    monkeypatch.setattr(script, "ROOT", tmp_path)
    monkeypatch.setattr(sys, "argv", ["write_reference.py", "--check"])
    with pytest.raises(SystemExit, match=r"schema\.json and docs/configuration\.md"):
        script.main()
    assert "old tables" in page.read_text()
    for flags in ([], ["--check"]):
        monkeypatch.setattr(sys, "argv", ["write_reference.py", *flags])
        script.main()
    assert page.read_text() == f"Prose.\n{script.MARK}{script.reference_tables()}"


def test_config_prints_only_toml_in_any_locale_and_does_not_import_torch(tmp_path):
    (old := tmp_path / "old.toml").write_text(
        'job.description = "Zoë"\ntraining.batch_size = 3', encoding="utf-8"
    )
    program = (sys.executable, "-X", "importtime", "-m", "titanlite")
    done = titanlite(
        "config --optimizer.fused --job.config_file",
        old,
        program=program,
        env={"PYTHONIOENCODING": "ascii"},
    )
    assert tomli.loads(done.stdout)["job"]["description"] == "Zoë"
    assert tomli.loads(done.stdout)["training"]["local_batch_size"] == 3
    assert "optimizer.fused is not needed" in done.stderr
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pydantic" in imported and not imported & {"torch", "numpy"}


def test_help_imports_no_torch():
    code = (
        "import contextlib, sys; from titanlite.cli import COMMANDS, main\n"
        "for name in COMMANDS:\n"
        "    with contextlib.suppress(SystemExit): main([name, '--help'])\n"
        "    assert 'torch' not in sys.modules, name"
    )
    assert titanlite(program=(sys.executable, "-c", code)).stdout.count("usage: titanlite") == len(
        COMMANDS
    )


@pytest.mark.parametrize(
    ("argv", "expected"), [(["confg"], "Did you mean config?"), (["config", "--a.b"], "a.b is")]
)
def test_an_error_exits_with_status_2(capsys, argv, expected):
    with pytest.raises(SystemExit) as caught:
        main(argv)
    output = capsys.readouterr()
    assert caught.value.code == 2 and expected in output.err and not output.out


@pytest.mark.parametrize(
    ("text", "flags"),
    [("training.steps = 1e3", ""), ('training.steps = "1E3"', ""), ("", "--training.steps 0.1e+4")],
)
def test_a_count_in_scientific_notation(tmp_path, text, flags):
    assert load(tmp_path, text, flags).training.steps == 1000


@pytest.mark.parametrize(
    ("text", "flags", "expected"),
    [
        ("job.description = " + "[" * 17 + "]" * 17, "", "more than 16 deep"),
        ("job.description = " + "[" * 5000 + "]" * 5000, "", "more than 16 deep"),
        ("a." * 500 + "a = 1", "", "more than 16 deep"),
        ("", "--data.sources " + "[" * 5000 + "]" * 5000, "more than 16 deep"),
        ("#" * 5_000_000, "", "larger than 4 MiB"),
        ("training.steps = " + "9" * 5000, "", "has a number above"),
        ("training.steps = 0x" + "f" * 5000, "", "has a number above"),
        ("", "--training.steps 1e30", "is too large"),
        ("", "--training.steps 1e999999999", "training.steps"),
        ("", "--training.steps 1.5e0", "training.steps"),
        ("", "--model.n_layers 1000000000", "The limit is 10,000."),
        ("", "--model.n_heads 1000000000000000003", "The limit is 100,000."),
        ("", "--training.local_batch_size 10000000000", "The limit is 1,000,000."),
        ('job.dump_folder = "a\\u0000b"', "", "NUL character"),
        ("", "--data.sources '[{path = web}]'", "cannot be read as inline TOML"),
        (
            "[[data.sources]]\npath = 'a'\nwieght = 1",
            "",
            "data.sources.0.wieght is not a config key",
        ),
        ("", "--validation.prompt caf\udce9", "validation.prompt is not UTF-8"),
        ("", "--validation.prompt --verbose", "--section.key=--value"),
    ],
    ids=lambda each: ascii(each[:30]),
)
def test_what_is_absurd_or_garbled_is_refused_by_name(tmp_path, text, flags, expected):
    assert expected in refusal(tmp_path, text, flags)


def test_every_limit_belongs_to_a_key_and_stands_in_the_reference():
    usage = flags_help()
    for key, most in LIMITS.items():
        assert f"--{key} (integer, at most {most:,};" in usage


def test_a_stored_config_is_not_held_to_the_rules_for_new_ones():
    stored = Config.model_validate({"job": {"dump_folder": "s3://a"}, "data": {"prefetch": 10**6}})
    assert (stored.job.dump_folder, stored.data.prefetch) == ("s3://a", 10**6)


OWN_OPTIMIZER = """
[optimizer]
name = "torch.optim:SGD"
[optimizer.options]
momentum = 0.9
Mixed-Case = {inner = [1, 2]}
[[optimizer.groups]]
Match = "embedding.*"
lr-scale = 2
[[optimizer.groups]]
match = "norm.*"
frozen = true
"""


def test_groups_and_options_from_a_file_from_flags_and_through_to_toml(tmp_path):
    config = load(tmp_path, OWN_OPTIMIZER)
    assert config.optimizer.options == {"momentum": 0.9, "Mixed-Case": {"inner": [1, 2]}}
    groups = [(each.match, each.lr_scale, each.frozen) for each in config.optimizer.groups]
    assert groups == [("embedding.*", 2, False), ("norm.*", 1, True)]
    flags = (
        "--optimizer.name torch.optim:SGD "
        "--optimizer.options '{momentum = 0.9, Mixed-Case = {inner = [1, 2]}}' --optimizer.groups "
        """'[{match = "embedding.*", lr_scale = 2}, {match = "norm.*", frozen = true}]'"""
    )
    assert load(tmp_path, "", flags) == config == load(tmp_path, to_toml(config))
    assert "lr_scale (number; default 1.0)" in flags_help()
    assert "--optimizer.options (table; default {})" in flags_help()


def test_a_flag_replaces_a_table_or_one_of_its_entries(tmp_path):
    def options(flags):
        return load(tmp_path, OWN_OPTIMIZER, flags).optimizer.options

    assert options("--optimizer.options '{}'") == {}
    entries = (
        "--optimizer.options.nesterov --optimizer.options.Mixed-Case sum --optimizer.options.a 1e-3"
    )
    assert options(entries) == {"momentum": 0.9, "Mixed-Case": "sum", "nesterov": True, "a": 1e-3}
    assert "inline TOML" in refusal(tmp_path, OWN_OPTIMIZER, """--optimizer.options '{"a": 1}'""")
    assert "takes no lr_scale" in refusal(tmp_path, OWN_OPTIMIZER + "lr_scale = 3")
