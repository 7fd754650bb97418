import pytest
import tomli
from config_files import load, refusal, value

from titanlite.config import model_shape, to_toml
from titanlite.config import torchtitan_keys as torchtitan
from titanlite.config.schema import FIELDS

# One job, in the keys of three dates and in today's.
JOB = {
    "2024": """
        job = {print_args = true}
        metrics = {rank_0_only = false, enable_color_printing = false}
        model = {name = "llama", flavor = "70B", norm_type = "fused_rmsnorm", tokenizer_path = "assets"}
        optimizer = {fused = true}
        checkpoint = {enable_checkpoint = false, interval_type = "steps", model_weights_only = true}
        [training]
        batch_size = 12
        warmup_steps = 30
        data_parallel_degree = 4
        tensor_parallel_degree = 2
        compile = true
        seed = 5
        enable_float8_linear = true
        enable_fsdp_float8_all_gather = true
        float8_scaling_type_input = "dynamic"
        [experimental]
        enable_async_tensor_parallel = true
        pipeline_parallel_degree = 2
        pipeline_parallel_schedule = "interleaved_1f1b"
        pipeline_parallel_microbatches = 4
        pipeline_parallel_split_points = ["layers.20", "layers.40", "layers.60"]
    """,
    "0.1.0": """
        job = {print_args = true}
        metrics = {save_for_all_ranks = true, disable_color_printing = true}
        model = {flavor = "70B", tokenizer_path = "assets", converters = "float8"}
        training = {local_batch_size = 12, compile = true, seed = 5}
        lr_scheduler = {warmup_steps = 30, lr_min = 0.0}
        checkpoint = {enable_checkpoint = false, last_save_model_weights_only = true}
        float8 = {enable_fsdp_float8_all_gather = true, force_recompute_fp8_weight_in_bwd = true}
        fault_tolerance = {enable = false, group_size = 0}
    """,
    "0.2.2": """
        job = {print_config = true}
        metrics = {save_for_all_ranks = true, disable_color_printing = true}
        model = {flavor = "70B", hf_assets_path = "assets", converters = ["quantize.linear.float8"]}
        training = {local_batch_size = 12, dtype = "float32", dataloader = {num_workers = 2}}
        lr_scheduler = {warmup_steps = 30}
        checkpoint = {enable = false, last_save_model_only = true, initial_load_in_hf = false}
        compile = {enable = true}
        debug = {seed = 5}
        quantize.linear.float8 = {enable_fsdp_float8_all_gather = true}
        quantize.grouped_mm.float8 = {fqns = []}
    """,
    "today": """
        job = {print_config = true}
        metrics = {save_for_all_ranks = true, disable_color_printing = true}
        model = {flavor = "70B", tokenizer_path = "assets"}
        training = {local_batch_size = 12}
        lr_scheduler = {warmup_steps = 30}
        checkpoint = {enable = false, last_save_model_only = true}
        compile = {enable = true}
        debug = {seed = 5}
        float8 = {enable = true, enable_fsdp_float8_all_gather = true}
    """,
}
PARALLELISM = """
    [parallelism]
    data_parallel_shard_degree = 4
    tensor_parallel_degree = 2
    enable_async_tensor_parallel = true
    pipeline_parallel_degree = 2
    pipeline_parallel_schedule = "Interleaved1F1B"
    pipeline_parallel_microbatch_size = 3
"""


@pytest.mark.parametrize("date", ["2024", "0.1.0", "0.2.2"])
def test_an_old_file_means_what_todays_does_and_is_rewritten_in_todays_keys(tmp_path, log, date):
    config = load(tmp_path, JOB[date] + ("" if date == "2024" else PARALLELISM))
    assert config == load(tmp_path, JOB["today"] + PARALLELISM)
    log.clear()
    assert load(tmp_path, to_toml(config)) == config and not log.text
    assert {
        f"{s}.{k}" for s, keys in tomli.loads(to_toml(config)).items() for k in keys
    } <= FIELDS.keys()


def test_the_tables_are_consistent():
    assert not torchtitan.KEYS & FIELDS.keys()
    assert {*torchtitan.RENAMED.values(), *torchtitan.INVERTED.values()} <= {
        *FIELDS, *torchtitan.IGNORED, *torchtitan.LACKING
    }  # fmt: skip


@pytest.mark.parametrize(
    ("text", "flags", "key", "expected"),
    [
        (
            "training.batch_size = 2\ntraining.local_batch_size = 2",
            "",
            "training.local_batch_size",
            2,
        ),
        (
            "training.batch_size = 2",
            "--training.local_batch_size 3",
            "training.local_batch_size",
            3,
        ),
        (
            "training.local_batch_size = 2",
            "--training.batch-size 3",
            "training.local_batch_size",
            3,
        ),
        ("compile.enable = true", "--training.no-compile", "compile.enable", False),
        ("", "--training.compile --compile.enable=true", "compile.enable", True),
        ("", "--metrics.no-rank_0_only", "metrics.save_for_all_ranks", True),
        ('metrics.rank_0_only = "false"', "", "metrics.save_for_all_ranks", True),
        ("validation.enabled = true", "", "validation.enable", True),
        (
            'model.attn_mask_type = "block_causal"\nmodel.use_flex_attn = true',
            "",
            "model.document_masking",
            True,
        ),
        ('model.flavor = "8B_flex"', "", "model.document_masking", True),
        ('model.flavor = "8B_varlen"', "", "model.flavor", "8B"),
        ('model.flavor = "8B_flex"', "--model.flavor 8B", "model.document_masking", False),
        (
            'model.tokenizer_path = "./tests/assets/test_tiktoken.model"',
            "",
            "model.vocab_size",
            2256,
        ),
        (
            'training.dataset = "c4_mini"',
            "",
            "training.dataset_path",
            "torchtitan/datasets/c4_mini",
        ),
        ('checkpoint.initial_load_path = ""', "", "checkpoint.initial_load_path", None),
        (
            "activation_checkpoint.selective_ac_option = 3",
            "",
            "activation_checkpoint.selective_ac_option",
            "3",
        ),
        (
            'parallelism.pipeline_parallel_schedule = "LoopedBFS"',
            "",
            "parallelism.pipeline_parallel_degree",
            1,
        ),
        (
            'training.data_parallel_type = "ddp"\ntraining.data_parallel_degree = 4',
            "",
            "parallelism.data_parallel_replicate_degree",
            4,
        ),
        (
            'experimental.pipeline_parallel_schedule = "gpipe"\nparallelism.pipeline_parallel_schedule = "GPipe"',
            "",
            "parallelism.pipeline_parallel_schedule",
            "GPipe",
        ),
    ],
)
def test_meanings(tmp_path, text, flags, key, expected):
    assert value(load(tmp_path, text, flags), key) == expected


@pytest.mark.parametrize(
    ("flavor", "sizes"),
    [
        ("debugmodel_moe", (256, 8, 16, 8, 128, 2048, 64, 8, 768)),
        ("30B-A3B", (2048, 48, 32, 4, 128, 151936, 128, 8, 768)),
        ("235B-A22B", (4096, 94, 64, 4, 128, 151936, 128, 8, 1536)),
    ],
)
def test_qwen3s_mixtures_have_the_sizes_of_torchtitan_0_2_2(tmp_path, flavor, sizes):
    keys = "parallelism = {expert_parallel_degree = 4, expert_tensor_parallel_degree = 1}"
    keys += "\ntraining.debug_moe_force_load_balance = true"
    config = load(tmp_path, f'model = {{name = "qwen3", flavor = "{flavor}"}}\n{keys}')
    shape = model_shape(config.model)
    names = "dim n_layers n_heads n_kv_heads head_dim vocab_size n_experts experts_per_token"
    assert tuple(getattr(shape, each) for each in [*names.split(), "expert_dim"]) == sizes
    assert shape.renormalize_top_k and not shape.tie_embeddings
    assert config.parallelism.expert_parallel_degree == 4 and config.debug.moe_force_load_balance


@pytest.mark.parametrize(("flavor", "millions"), [("271M", 271), ("1B", 1056), ("26B", 25704)])
def test_llama2s_other_flavors(tmp_path, flavor, millions):
    shape = model_shape(load(tmp_path, f'model.name = "llama2"\nmodel.flavor = "{flavor}"').model)
    assert round(shape.parameters / 1e6) == millions


@pytest.mark.parametrize(
    ("text", "flags", "recipe"),
    [
        ("", "", None),
        ('model.converters = "float8"', "", "tensorwise"),
        ("float8.enable_float8_linear = true", "", "tensorwise"),
        ('training.fp8_linear = "dynamic"', "", "tensorwise"),
        ('training.fp8_linear = ""', "", None),
        ('float8.recipe_name = ""', "", None),
        ("", "--float8.recipe_name all_axiswise", "rowwise"),
        ('quantize.linear.float8.recipe_name = "lw_axiswise_with_gw_hp"', "", "rowwise_with_gw_hp"),
        ('float8.enable_float8_linear = false\nfloat8.recipe_name = "rowwise"', "", None),
        ("float8.enable_float8_linear = false", "--float8.recipe_name rowwise", "rowwise"),
        ("float8.enable_float8_linear = false", "--model.converters float8", "tensorwise"),
        ('model.converters = ["float8"]', "--float8.no-enable", None),
        ('model.converters = ["float8"]', "--model.converters ''", None),
    ],
)
def test_what_turns_float8_on(tmp_path, text, flags, recipe):
    config = load(tmp_path, text, flags)
    assert (config.float8.recipe_name if config.float8.enable else None) == recipe
    assert config.model.converters == []


GATHER = "float8.enable_fsdp_float8_all_gather"


@pytest.mark.parametrize(
    ("text", "flags"),
    [(f"{GATHER} = true", ""), ("", f"--{GATHER}"), ("float8.enable = false", f"--{GATHER}")],
)
def test_a_float8_option_without_float8_is_pointed_out(tmp_path, text, flags, log):
    assert load(tmp_path, text, f"{flags} --float8.enable").float8.enable is True
    assert "Float8 is off" not in log.text
    assert load(tmp_path, text, flags).float8.enable is False
    assert f"Float8 is off, so {GATHER} does nothing" in log.text


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        (f"{GATHER} = true\nfloat8.enable = false", ""),
        (f'{GATHER} = true\nmodel.converters = ["float8"]', "--model.converters ''"),
        (f'{GATHER} = false\nfloat8.filter_fqns = ["output"]', ""),  # as torchtitan's files have it
    ],
)
def test_float8_options_may_stay_where_float8_is_meant_to_be_off(tmp_path, text, flags):
    config = load(tmp_path, text, flags)
    assert config.float8.enable is False and load(tmp_path, to_toml(config)) == config


def test_initial_load_in_hf_alone_takes_the_weights_from_the_assets(tmp_path):
    text = 'model.hf_assets_path = "assets/Qwen3"\ncheckpoint.initial_load_in_hf = true'
    assert load(tmp_path, text).checkpoint.initial_load_path == "assets/Qwen3"
    assert (
        load(tmp_path, text, "--checkpoint.initial_load_path other").checkpoint.initial_load_path
        == "other"
    )
    assert (
        load(tmp_path, text, "--checkpoint.no-initial-load-in-hf").checkpoint.initial_load_path
        is None
    )
    assert "names no model" in refusal(tmp_path, "checkpoint.initial_load_in_hf = true")


def test_a_count_of_microbatches_becomes_their_size(tmp_path):
    count, size = (
        "experimental.pipeline_parallel_microbatches",
        "parallelism.pipeline_parallel_microbatch_size",
    )
    job = "training.batch_size = 12\nparallelism.pipeline_parallel_degree = 2\n"
    assert value(load(tmp_path, f"{job}{count} = 4"), size) == 3
    assert value(load(tmp_path, f"{job}{count} = 4", "--training.batch_size 8"), size) == 2
    assert value(load(tmp_path, f"{job}{count} = 4", f"--{size} 6"), size) == 6
    assert value(load(tmp_path, f"{job}{size} = 6", f"--{count} 4"), size) == 3
    assert "disagree" in refusal(tmp_path, f"{job}{size} = 6\n{count} = 4")
    assert "must divide training.local_batch_size = 12" in refusal(tmp_path, f"{job}{count} = 5")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("training.batch_size = 2", "training.local_batch_size = 4"),
        ("metrics.rank_0_only = true", "metrics.save_for_all_ranks = true"),
        ('model.tokenizer_path = "a"', 'model.hf_assets_path = "b"'),
        ("float8.enable_float8_linear = false", 'model.converters = ["float8"]'),
    ],
)
def test_two_spellings_that_disagree(tmp_path, first, second):
    message = refusal(tmp_path, f"{first}\n{second}")
    assert first in message and second in message and "disagree" in message


@pytest.mark.parametrize(
    ("key", "off", "on"),
    [
        ("model.norm_type", '"rmsnorm"', '"layernorm"'),
        ("model.converters", "[]", '["mx"]'),
        ("optimizer.name", '"AdamW"', '"Adam"'),
        ("optimizer.early_step_in_backward", '"false"', "true"),
        ("training.dtype", '"float32"', '"bfloat16"'),
        ("activation_checkpoint.mode", '"selective"', '"memory_budget"'),
        ("checkpoint.interval_type", '"steps"', '"seconds"'),
        ("checkpoint.create_seed_checkpoint", "false", "true"),
        ("parallelism.expert_tensor_parallel_degree", "1", "8"),
        ("parallelism.pipeline_parallel_schedule_csv", '""', '"plan.csv"'),
        ("float8.scaling_type_weight", '"dynamic"', '"delayed"'),
        ("quantize.grouped_mm.float8.fqns", "[]", '["experts"]'),
        ("fault_tolerance.enable", "false", "true"),
        ("experimental.custom_import", '""', '"mine"'),
        ("comm.mode", '"default"', '"fake_backend"'),
    ],
)
def test_what_we_lack_is_accepted_only_while_off(tmp_path, key, off, on):
    assert load(tmp_path, f"{key} = {off}") == load(tmp_path)
    message = refusal(tmp_path, f"{key} = {on}")
    assert key in message and on.strip("[]") in message


def test_a_schedule_that_we_lack_is_refused_when_it_would_run(tmp_path):
    text = 'parallelism.pipeline_parallel_schedule = "LoopedBFS"\nparallelism.pipeline_parallel_degree = 2'
    assert '"LoopedBFS" is not a choice' in refusal(tmp_path, text)


def test_a_key_that_no_longer_matters_gets_one_note(tmp_path, log):
    config = load(
        tmp_path, "training.disable_loss_parallel = true", "--parallelism.disable_loss_parallel"
    )
    assert log.text.count("disable_loss_parallel is not needed") == 1
    assert config == load(tmp_path)


def test_an_unknown_key_in_an_old_section_stays_an_error(tmp_path):
    assert "Did you mean quantize.linear.float8.emulate?" in refusal(
        tmp_path, "quantize.linear.float8.emulte = true"
    )
