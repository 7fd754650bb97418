"""The batches depend on the config alone, and a saved position goes on exactly."""

import collections
import random

import numpy as np
import pytest
from data_helpers import corpus, documents, jsonl, mixture, packed, run, write

from titanlite.data import merge_states
from titanlite.data.order import Mixture, deal, permute
from titanlite.data.tokens import Tokens
from titanlite.errors import ConfigError, RunError


def counting(path, windows, first=0):
    """Token i is first + i, so that a row tells where it came from."""
    np.save(path, first + np.arange(windows * 32 + 1, dtype=np.uint32))
    return path


def opened(*flags):
    return corpus(*flags, vocab_size=10**6)


@pytest.fixture
def mixed(tmp_path):
    paths = [
        str(counting(tmp_path / f"{i}.npy", size, i * 100_000))
        for i, size in enumerate((50, 7, 300))
    ]
    return lambda *weights: mixture(
        tmp_path, *({"path": p, "weight": w} for p, w in zip(paths, weights, strict=False))
    )


def test_a_permutation_of_any_size_is_one():
    for size in [*range(1, 70), 1000, 1025]:
        assert sorted(permute(i, size, key=size) for i in range(size)) == list(range(size))


def test_a_shuffle_is_uniform_and_parts_neighbours():
    pairs = collections.Counter((permute(0, 10, key), permute(1, 10, key)) for key in range(9000))
    assert len(pairs) == 90 and min(pairs.values()) > 55 and max(pairs.values()) < 150
    order = np.array([permute(i, 10_000, 1) for i in range(10_000)])
    assert abs(np.corrcoef([order[1:], order[:-1], np.arange(9999)]) - np.eye(3)).max() < 0.04


def test_a_mixture_keeps_to_its_weights_at_every_point():
    rng = random.Random(0)
    for _ in range(30):
        weights = [rng.choice([0.01, 0.1, 0.7, 1.0, 3.0]) for _ in range(rng.randint(1, 5))]
        mix, given = Mixture(weights), [0] * len(weights)
        for number in range(300):
            assert mix.counts(number) == given
            assert (
                max(abs(n - number * w / sum(weights)) for n, w in zip(given, weights, strict=True))
                <= 2
            )
            source, before = mix.locate(number)
            assert before == given[source]
            given[source] += 1


def test_lanes_get_equal_shares_that_cover_each_epoch_once():
    for lanes in (1, 3, 8):
        for files in range(1, 20):
            turns = files // lanes + files % lanes
            dealt = [
                [deal(turns + turn, lane, lanes, files) for turn in range(turns)]
                for lane in range(lanes)
            ]
            assert all(
                sum(1 / each[3] for each in own) == pytest.approx(files / lanes) for own in dealt
            )
            whole = files - files % lanes
            expected = [(1, i, 0, 1) for i in range(whole)]
            expected += [(1, i, part, lanes) for i in range(whole, files) for part in range(lanes)]
            assert sorted(each for own in dealt for each in own) == expected


def test_a_token_file_is_read_as_it_is(tmp_path):
    batches, _ = run(
        opened("--data.no-shuffle --training.dataset", counting(tmp_path / "a.npy", 12)), 2
    )
    assert batches.reshape(16, 33).tolist() == [
        list(range(i % 12 * 32, i % 12 * 32 + 33)) for i in range(16)
    ]


def test_no_token_is_dropped_between_sequences_or_files(tmp_path):
    texts = documents(60)
    for i in range(3):
        write(tmp_path / "data" / f"{i}.jsonl", jsonl(texts[20 * i : 20 * i + 20]))
    rows = run(corpus("--data.no-shuffle --training.dataset", tmp_path / "data"), 5)[0].reshape(
        40, 33
    )
    assert rows[:, :-1].ravel().tolist() == packed(texts)[:1280]
    assert rows[:, 1:].ravel().tolist() == packed(texts)[1:1281]


def test_each_epoch_has_each_sample_once_in_a_new_order(tmp_path):
    flags = "--training.dataset", counting(tmp_path / "a.npy", 20)
    epochs = (run(opened(*flags), 10, ranks=2)[0][..., 0] // 32).reshape(4, 20).tolist()
    assert all(sorted(epoch) == list(range(20)) for epoch in epochs)
    other_seed = (run(opened(*flags, "--debug.seed 7"), 1, batch=20)[0][0, :, 0] // 32).tolist()
    assert len({*map(tuple, epochs), tuple(other_seed), tuple(range(20))}) == 6


def test_the_table_and_the_batches_follow_the_weights(mixed, log):
    data = opened(*mixed(5, 1, 2))
    data.log_table(data.train_loader(global_batch_size=8, dp_rank=0, dp_size=1), 40)
    batches, _ = run(data, 40)
    assert np.bincount(batches[..., 0].ravel() // 100_000).tolist() == [200, 40, 80]
    assert [line.split()[1:] for line in log.messages] == [
        ["share", "documents", "blank", "tokens", "epochs"],
        ["62.5%", "-", "-", "1,601", "4.00"],
        ["12.5%", "-", "-", "225", "5.71"],
        ["25.0%", "-", "-", "9,601", "0.27"],
    ]


def test_the_epochs_after_a_change_of_mixture_are_those_that_the_run_makes(mixed, log):
    head, state = run(opened(*mixed(9, 1)), 40)
    data = opened(*mixed(1, 3, 2), "--data.allow_changes")
    tail, _ = run(data, 20, state=state)
    given = np.bincount(np.concatenate([head, tail])[..., 0].ravel() // 100_000)
    loader = data.train_loader(global_batch_size=8, dp_rank=0, dp_size=1)
    loader.load_state_dict(state)
    data.log_table(loader, 20)
    shown = [float(line.split()[-1]) for line in log.messages[-3:]]
    assert shown == pytest.approx(given / [50, 7, 300], abs=0.005)


def test_each_source_has_its_own_text_column(tmp_path):
    paths = [str(write(tmp_path / f"{name}.jsonl", jsonl([name * 99], name))) for name in "ab"]
    flags = mixture(tmp_path, {"path": paths[0]}, {"path": paths[1], "text_column": "b"})
    assert run(corpus(*flags, "--data.text_column a"), 1)[0][0, :, 0].tolist() == [97, 98] * 4


def test_batches_are_the_same_in_any_layout_stopped_or_not(mixed):
    expected, end = run(opened(*mixed(0.5, 0.2, 0.3), "--data.prefetch 0"), 12, batch=12)
    for before, after, depth in [(1, 4, 1), (12, 2, 9), (3, 1, 0), (2, 6, 4)]:
        data = opened(
            *mixed(0.5, 0.2, 0.3), f"--data.prefetch {depth} --training.local_batch_size {after}"
        )
        head, state = run(data, 5, before, batch=12)
        tail, state = run(data, 7, after, batch=12, state=state)
        assert np.array_equal(np.concatenate([head, tail]), expected) and state == end


def test_another_batch_size_goes_on_with_the_same_samples(mixed):
    data = opened(*mixed(1, 2, 3))
    tail, _ = run(data, 4, batch=6, state=run(data, 3)[1])
    assert np.array_equal(tail.reshape(3, 8, 33), run(data, 6)[0][3:])


def test_resuming_reads_nothing_but_the_next_batch(mixed, monkeypatch):
    data, reads = opened(*mixed(1, 1), "--data.prefetch 0"), []
    state = run(data, 1)[1] | {"samples": 10**15}
    monkeypatch.setattr(Tokens, "read", lambda _, start, out: reads.append(start))
    assert run(data, 1, state=state)[1]["samples"] == 10**15 + 8 and len(reads) == 8


def test_moved_data_resumes(tmp_path):
    old, new = (
        write(tmp_path / name, jsonl(documents(50))) for name in ("old.jsonl", "new/name.jsonl")
    )
    expected, state = (
        run(corpus("--training.dataset", old), 4)[0],
        run(corpus("--training.dataset", old), 2)[1],
    )
    assert np.array_equal(run(corpus("--training.dataset", new), 2, state=state)[0], expected[2:])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("--training.seq_len 16", "training.seq_len was 32 and is 16"),
        ("--debug.seed 7", "debug.seed was"),
        ("--data.no-shuffle", "data.shuffle was true and is false"),
        ("--validation.fraction 0.1", "a.jsonl changed"),
        (
            "--model.tokenizer_path openai-community/gpt2",
            r"the tokenizer \(model.tokenizer_path\) changed",
        ),
        ("", "a.jsonl changed"),
    ],
)
def test_a_change_under_a_checkpoint_needs_a_setting(tmp_path, log, change, message):
    flags = "--training.dataset", write(tmp_path / "a.jsonl", jsonl(documents(50)))
    _, state = run(opened(*flags), 2)
    if not change:
        write(flags[1], flags[1].read_bytes().replace(b"d7:", b"D7:"))
    with pytest.raises(ConfigError, match=f"{message}.*--data.allow_changes"):
        run(opened(*flags, change), 1, state=state)
    _, state = run(opened(*flags, change, "--data.allow_changes"), 1, state=state)
    assert "Since the checkpoint" in log.text
    assert (
        run(opened(*flags, change), 1, state=state)[1]["samples"] == 16
    )  # the setting is needed once


def test_sources_keep_their_places_when_the_mixture_changes(mixed):
    head, state = run(opened(*mixed(1, 1)), 3)
    with pytest.raises(ConfigError, match=r"the weight of .*0.npy was 1.0 and is 3.0"):
        run(opened(*mixed(3, 1)), 1, state=state)
    tail, _ = run(opened(*mixed(2, 1, 1), "--data.allow_changes"), 5, state=state)
    starts = np.concatenate([head, tail])[..., 0].ravel()
    assert np.array_equal(starts[starts < 100_000], run(opened(*mixed(1)), 4)[0][..., 0].ravel())


def test_ranks_that_disagree_cannot_be_saved(mixed):
    data = opened(*mixed(1))
    with pytest.raises(RunError, match="The ranks differ"):
        merge_states([run(data, 1)[1], run(data, 2)[1]])
