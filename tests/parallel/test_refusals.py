import pytest
import torch
from flags import case
from harness import words

from titanlite.build import build_engine
from titanlite.config import load_config, model_shape
from titanlite.config.loading import shipped_configs
from titanlite.errors import ConfigError
from titanlite.parallel.layout import resolve_layout, stage_layers, stage_ranks
from titanlite.parallel.world import World


def layout_of(config, size, saved=None):
    return resolve_layout(config, model_shape(config.model), size, saved)


@pytest.mark.parametrize(
    ("names", "flags", "size", "message"),
    [
        (
            "",
            "--parallelism.tensor_parallel_degree 3",
            3,
            "= 3 does not divide the model's 4 KV heads. Use 1, 2 or 4.",
        ),
        ("tp", "", 3, "needs a multiple of 2 ranks, and there are 3"),
        ("tp", "--parallelism.data_parallel_shard_degree 2", 8, "needs 4 ranks, and there are 8"),
        ("tp", "--model.vocab_size 321", 2, "model.vocab_size = 322"),
        ("tp", "--model.ffn_dim 129", 2, "model.ffn_dim = 130"),
        ("tp batch1", "--training.seq_len 33", 2, "has 33 tokens"),
        ("rowwise", "--training.seq_len 33", 1, "float8 needs a multiple of 16"),
        ("", "--parallelism.context_parallel_degree 3", 3, "does not divide the 8 query heads"),
        ("", "--training.global_batch_size 6", 4, "cannot be shared by 4"),
        (
            "",
            "--training.global_batch_size 6",
            2,
            "not a multiple of training.local_batch_size = 2 x 2",
        ),
        (
            "compile",
            "--parallelism.enable_async_tensor_parallel",
            2,
            "needs parallelism.tensor_parallel_degree",
        ),
        ("async", "--compile.no-enable", 2, "Set compile.enable"),
        ("rowwise gather8", "", 2, "forward scales a weight by row"),
        (
            "tensorwise",
            "--float8.scaling_type_input delayed",
            1,
            "Dynamic scaling is the only kind",
        ),
        ("pp qwen3", "", 2, "tied embedding"),
        ("pp zerobubble compile", "", 2, "a compiled block cannot"),
        ("pp zbv full", "", 2, "checkpointing cannot serve"),
        ("pp batch1", "", 2, "1F1B needs at least 2"),
        ("pp interleaved", "--model.n_layers 3", 2, "4 stages, more than the model's 3 layers"),
    ],
)
def test_refused_before_launch(names, flags, size, message):
    with pytest.raises(ConfigError) as error:
        layout_of(case(names, flags), size)
    assert message in str(error.value)


def test_zero_bubble_schedules_are_refused_on_an_older_torch(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.11.0+cu130"))
    config = case("pp zerobubble")
    with pytest.raises(ConfigError, match=r"needs torch 2\.13 or newer, and this is 2\.11"):
        build_engine(
            config,
            model_shape(config.model),
            World(layout_of(config, 2), torch.device("cpu"), meshed=False),
        )


def test_accumulation_follows_the_data_parallel_degree():
    layout = layout_of(case("tp ddp", "--training.global_batch_size 48"), 8)
    assert (layout.shard, layout.data, layout.accumulation) == (2, 4, 6)


@pytest.mark.parametrize(("size", "local", "accumulation"), [(1, 2, 6), (4, 1, 3), (12, 1, 1)])
def test_a_resumed_run_keeps_its_global_batch(size, local, accumulation):
    layout = layout_of(case(""), size, saved=12)
    assert (layout.global_batch, layout.local_batch, layout.accumulation) == (
        12,
        local,
        accumulation,
    )


def test_stages_are_balanced_counting_the_head():
    # Llama 3 8B's head costs as much as 1.8 blocks at this length.
    config = load_config(
        words("--job.config_file llama3_8b --parallelism.pipeline_parallel_degree 4")
    )
    assert [len(each) for each in stage_layers(config, model_shape(config.model))] == [8, 8, 9, 7]
    assert stage_ranks(case("pp interleaved")) == [0, 1, 0, 1]
    assert stage_ranks(case("pp zbv")) == [0, 1, 1, 0]


@pytest.mark.parametrize("name", shipped_configs())
def test_shipped_configs_have_a_layout(name):
    size = {"llama3_70b": 64, "llama3_405b": 512}.get(name, 8)
    assert layout_of(load_config(["--job.config_file", name]), size).world_size == size
