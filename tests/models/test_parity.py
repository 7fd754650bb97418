"""The decoder against transformers."""

import pytest
import torch
import transformers
from harness import build, tiny

from titanlite.config import model_shape
from titanlite.data import make_batch
from titanlite.models import IGNORE, Decoder
from titanlite.models.fusion import split

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
FAMILIES = {
    "llama2": (transformers.LlamaConfig, {"rope_type": "default", "rope_theta": 1e4}, 1e-5, False),
    "llama3": (transformers.LlamaConfig, LLAMA3_ROPE, 1e-5, False),
    "qwen2": (transformers.Qwen2Config, {"rope_type": "default", "rope_theta": 1e6}, 1e-6, True),
    "qwen3": (transformers.Qwen3Config, {"rope_type": "default", "rope_theta": 1e6}, 1e-6, True),
}
THEIR_NAMES = {
    "embedding": ["embed_tokens"],
    "attention_norm": ["input_layernorm"],
    "ffn_norm": ["post_attention_layernorm"],
    "attention.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attention.out": ["self_attn.o_proj"],
    "attention.q_norm": ["self_attn.q_norm"],
    "attention.k_norm": ["self_attn.k_norm"],
    "feed_forward.gate_up": ["mlp.gate_proj", "mlp.up_proj"],
    "feed_forward.down": ["mlp.down_proj"],
}


def counterparts(theirs, name):
    if name == "head.weight":
        return [theirs.lm_head.weight]
    ours = next((each for each in THEIR_NAMES if each + "." in name), "norm")
    return [
        theirs.model.get_parameter(name.replace(ours, each))
        for each in THEIR_NAMES.get(ours, ["norm"])
    ]


def pair(family, **options):
    kind, rope, eps, tied = FAMILIES[family]
    shape = model_shape(tiny(f"--model.name {family}").model)
    sizes = {"hidden_size": 64, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 16}
    config = kind(
        **sizes, num_hidden_layers=2, intermediate_size=128, vocab_size=320, max_position_embeddings=131072,
        rope_parameters=dict(rope), rms_norm_eps=eps, tie_word_embeddings=tied,
    )  # fmt: skip
    theirs, ours = transformers.AutoModelForCausalLM.from_config(config), Decoder(shape, **options)
    torch.manual_seed(0)
    with torch.no_grad():
        for name, weight in ours.named_parameters():
            weight.normal_(std=0.15).add_("norm" in name)
            for their, piece in zip(
                counterparts(theirs, name), split(name, weight, shape), strict=True
            ):
                their.copy_(piece)
    assert (
        sum(each.numel() for each in ours.parameters())
        == theirs.num_parameters()
        == shape.parameters
    )
    return ours, theirs


def assert_same_gradients(ours, theirs):
    for name, weight in ours.named_parameters():
        for their, piece in zip(
            counterparts(theirs, name), split(name, weight.grad, ours.shape), strict=True
        ):
            assert (piece - their.grad).norm() <= 2e-5 * their.grad.norm(), name


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_loss_and_gradients(family):
    ours, theirs = pair(family)
    ours.head.chunk_tokens = 32
    ids, labels = torch.randint(320, (2, 3, 40))
    labels[0, 5:30] = IGNORE
    positions = torch.arange(40).expand(3, -1)
    logits = theirs(ids).logits.flatten(0, 1)
    torch.testing.assert_close(ours(ids, positions), logits, atol=2e-5, rtol=1e-5)
    expected = torch.nn.functional.cross_entropy(
        logits, labels.flatten(), ignore_index=IGNORE, reduction="sum"
    )
    loss = ours(ids, positions, labels)
    torch.testing.assert_close(loss, expected)
    (0.3 * loss).backward()
    (0.3 * expected).backward()
    assert_same_gradients(ours, theirs)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_at_distant_positions(family):
    """Only wide gaps show the scaling of the slow frequencies."""
    ours, theirs = pair(family)
    ids, positions = torch.randint(320, (1, 24)), torch.arange(24)[None] * 1000
    expected = theirs(ids, position_ids=positions, attention_mask=torch.ones_like(ids)).logits[0]
    torch.testing.assert_close(ours(ids, positions), expected, atol=5e-3, rtol=0)


def test_document_masking_equals_each_document_alone():
    ours, theirs = pair("qwen3", document_masking=True)
    config, end = tiny("--model.name qwen3 --model.document_masking"), 1
    rows = [
        [7, 1, 12, 13],
        [20, 13],
    ]  # the lengths of each row's documents, their last token included
    documents = [
        [torch.cat([torch.randint(2, 320, (n - 1,)), torch.tensor([end])]) for n in row]
        for row in rows
    ]
    engine = build(config)
    engine.parts[0].load_state_dict(ours.state_dict())
    loss, tokens = engine.runner.train(
        make_batch(torch.stack(list(map(torch.cat, documents))).numpy(), end)
    )
    expected = sum(
        torch.nn.functional.cross_entropy(
            theirs(each[None, :-1]).logits[0], each[1:], reduction="sum"
        )
        for row in documents
        for each in row
        if len(each) > 1
    )
    expected.backward()
    assert tokens == 66 - 6
    assert loss.item() == pytest.approx(expected.item(), rel=1e-6)
    assert_same_gradients(engine.parts[0], theirs)
