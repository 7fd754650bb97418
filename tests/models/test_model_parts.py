import pytest
import torch
from flags import case
from harness import build, random_rows, step, tiny
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils._python_dispatch import TorchDispatchMode

from titanlite.config import load_config, model_shape
from titanlite.config.shapes import PRESETS, model_title
from titanlite.errors import ConfigError
from titanlite.models import IGNORE, Decoder, context, create_model
from titanlite.models.head import Head, chunk_size
from titanlite.parallel.spawn import run_ranks

CPU = torch.device("cpu")
# From the models' published cards.
PARAMETERS = {
    ("llama2", "7B"): 6_738_415_616,
    ("llama2", "13B"): 13_015_864_320,
    ("llama2", "70B"): 68_976_648_192,
    ("llama3", "1B"): 1_235_814_400,
    ("llama3", "3B"): 3_212_749_824,
    ("llama3", "8B"): 8_030_261_248,
    ("llama3", "70B"): 70_553_706_496,
    ("llama3", "405B"): 405_853_388_800,
    ("qwen2", "0.5B"): 494_032_768,
    ("qwen2", "1.5B"): 1_543_714_304,
    ("qwen2", "3B"): 3_085_938_688,
    ("qwen2", "7B"): 7_615_616_512,
    ("qwen3", "0.6B"): 596_049_920,
    ("qwen3", "1.7B"): 1_720_574_976,
    ("qwen3", "4B"): 4_022_468_096,
    ("qwen3", "8B"): 8_190_735_360,
    ("qwen3", "14B"): 14_768_307_200,
    ("qwen3", "32B"): 32_762_123_264,
    ("qwen3", "30B-A3B"): 30_532_122_624,
    ("qwen3", "235B-A22B"): 235_093_634_560,
}


def preset(name, flavor):
    return model_shape(load_config(["--model.name", name, "--model.flavor", flavor]).model)


@pytest.mark.parametrize(
    ("name", "flavor"), [(n, f) for n in PRESETS for f in PRESETS[n] if f != "debugmodel"]
)
def test_presets_have_the_published_size(name, flavor):
    shape = preset(name, flavor)
    with torch.device("meta"):
        built = sum(each.numel() for each in Decoder(shape).parameters())
    assert built == shape.parameters == PARAMETERS[name, flavor]


def test_a_reshaped_model_does_not_go_by_its_flavor():
    assert model_title(load_config(["--model.flavor=8B", "--model.dim=4096"]).model) == "llama3 8B"
    assert model_title(tiny().model) == "llama3 with dim 64 and 2 layers"


def test_flops_per_token():
    assert preset("llama3", "8B").flops_per_token(8192) == 57_914_449_920
    # Tied, so the one table counts as the head; and its heads are wider than dim / n_heads.
    assert (
        preset("qwen3", "0.6B").flops_per_token(4096) == 6 * 596_049_920 + 12 * 28 * 16 * 128 * 4096
    )


@pytest.mark.parametrize("limit", [1, 16, 48, 1000])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
def test_chunked_loss_equals_cross_entropy(limit, dtype, tolerance):
    torch.manual_seed(limit)
    head, hidden, labels = (
        Head(24, 50),
        torch.randn(70, 24).to(dtype).requires_grad_(),
        torch.randint(50, (70,)),
    )
    labels[:20], head.chunk_tokens = IGNORE, limit
    torch.nn.init.normal_(head.weight, std=0.2)
    expected = torch.nn.functional.cross_entropy(
        hidden.double() @ head.weight.double().T, labels, ignore_index=IGNORE, reduction="sum"
    )
    loss = head(hidden, labels)
    assert loss.item() == pytest.approx(expected.item(), rel=tolerance)
    found, wanted = (
        torch.autograd.grad(each * 0.5, [hidden, head.weight]) for each in (loss, expected)
    )
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


def test_the_full_logits_never_exist():
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    head = Head(8, 1000)
    head.chunk_tokens = 32
    with Sizes():
        head(torch.randn(512, 8, requires_grad=True), torch.randint(1000, (512,))).backward()
    assert max(sizes) == 32 * 1000


def test_chunks_are_even_and_fit_float8():
    assert [
        chunk_size(*each) for each in [(8192, 2048), (2064, 2048), (10, 256), (4112, 2048)]
    ] == [
        2048,
        1040,
        10,
        1376,
    ]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_block_sparse_mask_attends_as_the_dense_one(monkeypatch):
    """A CPU has flex attention's forward only."""
    monkeypatch.setattr(context, "_compiled_block_mask", lambda: create_block_mask)
    positions = torch.stack(
        [torch.cat([torch.arange(n) for n in row]) for row in ([200, 1, 183], [384])]
    )
    shape, (q, k, v) = (
        model_shape(tiny().model),
        (torch.randn(2, heads, 384, 16) for heads in (4, 2, 2)),
    )
    dense, sparse = (context.reach_mask(positions, sparse=each) for each in (False, True))
    assert sparse.to_dense()[:, 0].tolist() == [
        [[1, 0, 0], [1, 1, 0], [0, 1, 1]],
        [[1, 0, 0], [1, 1, 0], [1, 1, 1]],
    ]
    outputs = [context.Context(shape, positions, mask).attend(q, k, v) for mask in (dense, sparse)]
    torch.testing.assert_close(*outputs)


def add_buffer(model):
    model.register_buffer("table", torch.ones(3))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model.converters nowhere:convert", "cannot be imported"),
        ("--model.block torch.nn:Linear", "must be a subclass"),
        (f"--model.converters {__name__}:add_buffer", "added the buffer table"),
    ],
)
def test_faulty_extensions_are_refused(flags, message):
    config = tiny(flags)
    with pytest.raises(ConfigError, match=message):
        create_model(config.model, model_shape(config.model))


def test_a_block_and_a_converter_of_ones_own():
    engine = build(case("own"))
    model, seen = engine.parts[0], []
    model.layers["0"].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    table = model.embedding.weight.detach().clone()
    step(engine, 1)
    torch.testing.assert_close(seen[0], 8 * table[random_rows(engine, 1)[:, :-1].flatten()])
    assert (engine.weights()["layers.1.after_ffn.weight"] != 1).all()


def add_gain(model):
    model.layers["0"].gain = torch.nn.Parameter(torch.empty(64))


def test_tensor_parallelism_refuses_a_parameter_that_it_cannot_reduce():
    with pytest.raises(ConfigError, match=r"no plan for layers\.0\.gain"):
        run_ranks(2, build, case("tp", f"--model.converters {__name__}:add_gain"), 2)
