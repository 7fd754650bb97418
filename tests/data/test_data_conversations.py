"""Conversations, from files to batches, against ids and labels that are worked out by hand."""

import contextlib
import csv
import gzip
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from chats import NONE, TEMPLATE, as_jsonl, by_hand, chat, chat_file, chats, unpack, with_template
from data_helpers import corpus, documents, jsonl, mixture, packed, tokens_of, write
from harness import TINY, words

from titanlite.cli import plan, show, tokenize, verify
from titanlite.data import conversation_shards, merge_states, tokenizing
from titanlite.errors import ConfigError

CHATS = chats(40)
EXPECTED = sorted(map(by_hand, CHATS))
JOB = ("--training.seq_len 64", *with_template())


def opened(dataset, *flags):
    return corpus(*JOB, "--training.dataset", dataset, *flags)


def batches(data, steps, ranks=1, size=4, state=None):
    """The global batches as [steps, field, row, token], and the position after them."""
    shares, states = [], []
    for rank in range(ranks):
        loader = data.train_loader(global_batch_size=size, dp_rank=rank, dp_size=ranks)
        with contextlib.closing(loader):
            if state:
                loader.load_state_dict(state)
            shares.append([next(loader) for _ in range(steps)])
            states.append(loader.state_dict())
    return np.concatenate(shares, axis=2), json.loads(json.dumps(merge_states(states)))


def epochs(data, count=1):
    sequences = len(data.parts[0].packed(data.config))
    return [unpack([batch]) for batch in batches(data, count, size=sequences)[0]]


def held_out(data, ranks=1):
    shares = (data.held_out.batches(dp_rank=rank, dp_size=ranks) for rank in range(ranks))
    return sorted(unpack(batch for share in shares for batch in share))


def arrow_bytes(save, table):
    out = io.BytesIO()
    save(table, out)
    return out.getvalue()


def as_csv(rows):
    out = io.StringIO()
    csv.writer(out).writerows(
        [["id", *rows[0]], *([1, *map(json.dumps, x.values())] for x in rows)]
    )
    return out.getvalue()


def forms(rows):
    table, lines = pa.Table.from_pylist(rows), "".join(json.dumps(each) + "\n" for each in rows)
    columns = {key: dict(enumerate(each[key] for each in rows)) for key in rows[0]}
    return {
        "a.jsonl": lines,
        "saved.jsonl": "\ufeff\r\n"
        + lines.replace("\n", "\r\n\r\n").replace("messages", "Messages"),
        "a.jsonl.gz": gzip.compress(lines.encode()),
        "a.json": json.dumps(rows, indent=1),
        "pandas.json": json.dumps(columns),
        "a.csv": as_csv(rows),
        "a.parquet": arrow_bytes(lambda *to: pq.write_table(*to, row_group_size=7), table),
        "a.arrow": arrow_bytes(pa.feather.write_feather, table),
    }


@pytest.mark.parametrize("name", forms([{"messages": []}]))
def test_each_format_gives_each_conversation_once_with_its_tools(tmp_path, name):
    rows = [{"messages": each, "tools": [{"name": "f"}]} for each in CHATS]
    (epoch,) = epochs(opened(write(tmp_path / name, forms(rows)[name])))
    assert sorted(epoch) == sorted(by_hand(each, "[f]") for each in CHATS)


def test_the_order_and_the_checkpoints_do_not_depend_on_how_a_file_was_saved(tmp_path):
    expected, state = batches(opened(chat_file(tmp_path, CHATS)), 2)
    for name, content in forms([{"messages": each} for each in CHATS]).items():
        data = opened(write(tmp_path / name, content))
        assert np.array_equal(batches(data, 2)[0], expected), name
        batches(data, 1, state=state)


def test_a_folder_may_mix_formats_and_spellings(tmp_path, monkeypatch, log):
    monkeypatch.setattr(tokenizing, "SHARD_BYTES", 1)
    names = {"user": "human", "assistant": "gpt"}
    shared = [[{"from": names[m["role"]], "value": m["content"]} for m in x] for x in CHATS[20:35]]
    lists = [{key: [m[key] for m in each] for key in ("role", "content")} for each in CHATS[35:38]]
    write(tmp_path / "train-0.jsonl", as_jsonl([None, [], *CHATS[:20]]))
    write(tmp_path / "train-1.jsonl", as_jsonl(shared, "conversations"))
    pq.write_table(pa.table({"messages": lists}), tmp_path / "train-2.parquet")
    write(tmp_path / "train-3.json", json.dumps([{"messages": each} for each in CHATS[38:]]))
    write(tmp_path / "train-stats.json", '{"conversations": 40}')
    write(tmp_path / "test.jsonl", as_jsonl([chat("held", "out")]))
    data = opened(tmp_path)
    assert sorted(epochs(data)[0]) == EXPECTED and len(data.parts[0].content.shards) == 4
    assert data.table()[1].split()[2:4] == ["40", "2"] and "train-stats.json" in log.text
    write(tmp_path / "train-4.jsonl", jsonl(["text"]))
    with pytest.raises(ConfigError, match=r'train-4.jsonl: there is no column "messages"'):
        opened(tmp_path)


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_text_wins_over_messages_with_a_warning_unless_one_is_named(tmp_path, name, log):
    path = write(tmp_path / name, forms([{"messages": x, "text": "words"} for x in CHATS])[name])
    text = packed(['"words"' if name == "a.csv" else "words"] * 40)
    assert tokens_of(path, "--data.text_column text") == tokens_of(path) == text
    said = [each.levelname for each in log.records if "has conversations too" in each.message]
    assert said == ["INFO", "WARNING"]
    assert sorted(epochs(opened(path, "--data.text_column messages"))[0]) == EXPECTED


def test_conversations_that_follow_text_in_one_table_get_the_warning_too(tmp_path, log):
    table = pa.table({"text": ["a"] * 200 + [None], "messages": [None] * 200 + CHATS[:1]})
    pq.write_table(table[:150], tmp_path / "0.parquet")
    pq.write_table(table[1:], tmp_path / "1.parquet")
    assert tokens_of(tmp_path) == packed(["a"] * 349)
    assert log.text.count("has conversations too") == 1


def test_conversations_that_follow_much_text_in_a_jsonl_file_get_the_warning(tmp_path, log):
    path = tmp_path / "a.jsonl"
    path.write_text('{"text": "a"}\n' * 10_001 + json.dumps({"messages": CHATS[0]}))
    assert tokens_of(path) == packed(["a"] * 10_001)
    assert log.text.count("has conversations too") == 1


def test_any_column_can_be_named_and_one_of_strings_stays_text(tmp_path):
    path = write(tmp_path / "a.jsonl", as_jsonl(CHATS, "chosen"))
    assert sorted(epochs(opened(path, "--data.text_column chosen"))[0]) == EXPECTED
    path = write(tmp_path / "b.jsonl", jsonl(["hello"], "messages"))
    assert tokens_of(path, "--data.text_column messages") == packed(["hello"])


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("a.jsonl", "row 31:"),
        ("saved.jsonl", "row 62:"),
        ("a.json", r"row 31 \(line LINE\):"),
        ("a.csv", r"row 31 \(line 32\):"),
        ("a.parquet", "row 31:"),
    ],
)
def test_a_bad_conversation_is_reported_with_its_file_and_row(tmp_path, monkeypatch, name, place):
    monkeypatch.setattr(conversation_shards, "BATCH_CHARS", 2000)
    bad = [{"role": "robot", "content": "?"}, {"role": "assistant", "content": "!"}]
    content = forms([{"messages": each} for each in [*CHATS[:30], bad, *CHATS]])[name]
    if name == "a.json":  # the record begins three lines before its first role
        place = place.replace("LINE", str(content[: content.index("robot")].count("\n") - 2))
    with pytest.raises(ConfigError, match=f'{name}, {place} .*"robot"'):
        opened(write(tmp_path / name, content))


def test_a_record_with_other_fields_is_named_also_when_the_cache_is_used(tmp_path, log):
    path = write(tmp_path / "a.jsonl", as_jsonl([None, *CHATS]) + as_jsonl(CHATS[:2], "mesages"))
    assert opened(path).table()[1].split()[2:4] == ["40", "3"]
    opened(path.rename(tmp_path / "moved.jsonl"))
    for name in ("a.jsonl", "moved.jsonl"):
        assert f'{name}, row 42 has no conversation, and only the fields ["mesages"]' in log.text


def test_a_source_with_nothing_to_train_on_is_refused(tmp_path, monkeypatch):
    with pytest.raises(ConfigError, match=r"within training.seq_len = 64 .* longest has 111"):
        opened(chat_file(tmp_path, [chat("q", "a" * 100)]))
    with pytest.raises(ConfigError, match="no conversation to train on"):
        opened(chat_file(tmp_path, [None, []]))
    monkeypatch.setattr(conversation_shards, "MAX_CONVERSATION_CHARS", 99)
    with pytest.raises(ConfigError, match="row 2: The conversation is over the limit"):
        opened(chat_file(tmp_path, [CHATS[0], chat("q", "a" * 100)]))


def test_a_long_conversation_keeps_its_whole_answers_and_the_table_says_so(tmp_path, log):
    exact, one_over = chat("q", "a" * 53), chat("r", "b" * 54)  # its last token is a line break
    cut, lost = chat("s", "c", "t", "d" * 60), chat("u", "e" * 55)
    data = opened(chat_file(tmp_path, [exact, one_over, cut, lost]))
    kept = [by_hand(exact), *([x[:-1] for x in by_hand(each)] for each in (one_over, cut[:2]))]
    assert sorted(epochs(data)[0]) == sorted(map(tuple, kept))
    assert data.table()[-1].endswith(  # 64 + 64 + 11 tokens, of which 54 + 55 + 2 are trained
        "3 conversations in 3 sequences of 64 tokens, with 27.6% padding. 79.9% of their tokens "
        "carry loss. Too long: 3, of up to 83 tokens (2 cut after the last answer that fits, 1 "
        "left out because none does)."
    )
    data.log_table(data.train_loader(global_batch_size=2, dp_rank=0, dp_size=1), 3)
    assert log.messages[1].split()[-2:] == ["139", "2.00"]  # tokens and epochs
    assert log.records[-1].levelname == "WARNING" and log.messages[-1].startswith("75% of the")


def test_batches_of_4096_tokens_have_under_two_percent_of_padding(tmp_path):
    sizes = np.random.default_rng(0).lognormal(5.6, 1, (600, 2)).astype(int).clip(1, 2000)
    conversations = [chat("q" * asked, "a" * answered) for asked, answered in sizes]
    data = opened(chat_file(tmp_path, conversations), "--training.seq_len 4096")
    count = len(data.parts[0].packed(data.config))
    inputs, labels, _ = batches(data, 1, size=count)[0][0]
    tokens, trained = np.count_nonzero(inputs), np.count_nonzero(labels != NONE)
    assert (tokens, trained) == (sizes.sum() + 600 * 10, sizes[:, 1].sum() + 600)
    assert (padding := 1 - tokens / inputs.size) < 0.02
    assert f"{padding:.1%} padding. {trained / tokens:.1%} of" in data.table()[-1]


def test_no_id_marks_a_boundary_or_padding(tmp_path):
    conversations = [chat("\0\0", "\0"), chat("a\0", "b\0\0")]
    (epoch,) = epochs(opened(chat_file(tmp_path, conversations), "--model.document_masking"))
    assert sorted(epoch) == sorted(map(by_hand, conversations))


def test_each_epoch_has_a_new_order_that_follows_the_seed(tmp_path):
    path = chat_file(tmp_path, CHATS)
    first, second = epochs(opened(path), 2)
    (other,) = epochs(opened(path, "--debug.seed 7"))
    assert sorted(first) == sorted(second) == sorted(other) == EXPECTED
    assert first != second and first != other
    equal = [chat(f"{n:02}", "abc") for n in range(20)]
    in_order = epochs(opened(chat_file(tmp_path, equal), "--data.no-shuffle"), 2)
    assert in_order == [list(map(by_hand, equal))] * 2


@pytest.mark.parametrize("masking", ["", "--model.document_masking"])
def test_a_mixture_keeps_its_text_as_it_is_and_resumes_on_other_ranks(tmp_path, masking):
    text, talk = write(tmp_path / "a.jsonl", jsonl(documents(99))), chat_file(tmp_path, CHATS)
    job = (*JOB, masking, *mixture(tmp_path, {"path": str(text)}, {"path": str(talk), "weight": 3}))
    whole = batches(corpus(*job), 12)[0]
    rows = whole.transpose(0, 2, 1, 3).reshape(-1, 3, 64)
    is_text = (rows[:, 0] == 256).any(axis=1)
    for path, own in ((text, rows[is_text]), (talk, rows[~is_text])):
        alone = batches(opened(path, masking), len(own), size=1)[0]
        assert np.array_equal(own, alone[:, :, 0])
    assert is_text.sum() == 12

    before, state = batches(corpus(*job), 5, ranks=2)
    after = batches(corpus(*job, "--data.prefetch 0"), 7, ranks=4, state=state)[0]
    assert np.array_equal(np.concatenate([before, after]), whole)
    with pytest.raises(ConfigError, match=r"chat.jsonl changed .*data.chat_template"):
        batches(corpus(*job, *with_template(TEMPLATE.replace("$", "#"))), 1, state=state)


def test_conversations_join_a_run_on_text_which_keeps_its_place(tmp_path):
    text, talk = write(tmp_path / "a.jsonl", jsonl(documents(99))), chat_file(tmp_path, CHATS)
    job = (*JOB, *mixture(tmp_path, {"path": str(text)}, {"path": str(talk)}))
    state = batches(opened(text), 3)[1]
    with pytest.raises(ConfigError, match="allow_changes"):
        batches(corpus(*job), 1, state=state)
    (step,) = batches(corpus(*job, "--data.allow_changes"), 1, size=8, state=state)[0]
    assert np.array_equal(step[:, 0::2], batches(opened(text), 4)[0][3])
    assert np.array_equal(step[:, 1::2], batches(opened(talk), 1)[0][0])


def test_the_cache_is_used_again_and_follows_the_template(tmp_path, monkeypatch):
    path, cache = chat_file(tmp_path, CHATS), ("--data.cache_folder", tmp_path / "cache")
    first = epochs(opened(path, *cache))
    (shard,) = (tmp_path / "cache").rglob("*.chat")
    shard.write_bytes(shard.read_bytes().replace(b"a\0\0\x80", b"a\0\0\0"))
    assert epochs(opened(path, *cache)) == first  # what is damaged is made again
    (other,) = epochs(opened(path, *cache, *with_template(TEMPLATE.replace("$", "#"))))
    assert all(ord("#") in labels and ord("$") not in ids for ids, labels in other)
    monkeypatch.delattr(conversation_shards, "read_conversations")
    moved = path.rename(tmp_path / "moved.jsonl")
    assert sorted(epochs(opened(moved, *cache, "--training.seq_len 99"))[0]) == EXPECTED


def test_validation_holds_out_whole_conversations_on_any_number_of_ranks(tmp_path):
    path = chat_file(tmp_path, CHATS)
    data = opened(path, "--validation.enable --validation.fraction 0.25 --validation.seq_len 80")
    assert sorted(epochs(data)[0]) == sorted(map(by_hand, CHATS[:30]))
    assert held_out(data) == held_out(data, ranks=3) == sorted(map(by_hand, CHATS[30:]))
    text = write(tmp_path / "a.jsonl", jsonl(documents(99)))
    data = opened(text, "--validation.enable --validation.dataset", path)
    assert held_out(data) == EXPECTED and data.chat is None and data.has_conversations
    with pytest.raises(ConfigError, match=r"has no conversation. .*validation.fraction"):
        opened(path, "--validation.enable --validation.fraction 0.001")


def test_a_token_folder_gives_the_same_run_and_is_never_misread(tmp_path, capsys):
    path, out = chat_file(tmp_path, CHATS), tmp_path / "tokens"
    tokenize.main(words(*with_template(), "--training.dataset", path, "--out", out))
    assert ": 40 conversations in " in capsys.readouterr().out
    expected, state = batches(opened(path), 3)
    assert np.array_equal(batches(opened(out), 3)[0], expected)
    assert np.array_equal(*(batches(opened(each), 2, state=state)[0] for each in (path, out)))

    # The release before reads only format 1, and takes any .npy or .bin for plain ids.
    assert json.loads((out / "titanlite_tokens.json").read_text())["format"] == 2
    with pytest.raises(ConfigError, match="has no file to read"):
        opened(out / "0*")
    with pytest.raises(ConfigError, match="another chat template"):
        opened(out, *with_template(TEMPLATE.replace("$", "#")))
    content = (shard := out / "00000.chat").read_bytes()
    for damaged, reason in [
        (content[:8] + b"\2" + content[9:], "has format 2, and this titanlite reads 1"),
        (content[:-1], "damaged .*header"),
        (content.replace(b"a\0\0\x80", b"a\0\0\0"), "damaged .*checksum"),
    ]:
        shard.write_bytes(damaged)
        with pytest.raises(ConfigError, match=reason):
            opened(out)


def test_a_bucket_gives_the_batches_of_its_local_copy(tmp_path):
    import fsspec

    path, url = chat_file(tmp_path, CHATS), f"memory://{tmp_path.name}"
    tokenize.main(words(*with_template(), "--training.dataset", path, "--out", tmp_path / "tokens"))
    fsspec.filesystem("memory").put(f"{tmp_path}/", f"{url}/", recursive=True)
    flags = "--training.seq_len 30"  # so that some are too long
    expected = batches(opened(path, flags), 3)[0]
    for name in ("chat.jsonl", "tokens"):
        data = opened(f"{url}/{name}", flags, "--data.cache_folder", tmp_path / "cache" / name)
        assert np.array_equal(batches(data, 3)[0], expected)


def test_the_planner_refuses_conversations_without_compile_as_a_gpu_would(tmp_path, capsys):
    job = words(TINY, "--training.dataset", chat_file(tmp_path, CHATS))
    with pytest.raises(ConfigError, match=r"Set compile.enable"):
        plan.main(job)
    plan.main([*job, "--compile.enable"])
    plan.main(words(TINY, "--training.dataset", tmp_path / "on_the_cluster.jsonl"))
    validated = words(TINY, "--validation.enable --validation.dataset", job[-1])
    with pytest.raises(ConfigError, match=r"between packed conversations .* Set compile.enable"):
        plan.main(validated)
    plan.main([*validated, "--compile.enable"])
    assert capsys.readouterr().out


def test_verify_is_told_of_conversations_wherever_the_config_shows_them(tmp_path, monkeypatch):
    told = []
    monkeypatch.setattr("titanlite.verify.report.verify", lambda *job: told.append(job[-1]) or True)
    text, talk = write(tmp_path / "a.jsonl", jsonl(["a"])), chat_file(tmp_path, CHATS)
    for flags, expected in [
        (mixture(tmp_path, {"path": str(tmp_path / "missing")}, {"path": str(talk)}), True),
        (("--model.document_masking --training.dataset", talk), True),
        (("--training.dataset", text, *with_template()), False),
        (("--training.dataset memory://unread --data.text_column messages",), True),
        (("--training.dataset memory://unread", *with_template()), True),
        (("--training.dataset memory://unread",), False),
    ]:
        verify.main(words(TINY, "--world-size 2", *flags))
        assert told.pop() is expected, flags


def shown(capsys, *flags):
    show.main(words(TINY, *flags))
    return capsys.readouterr().out


def test_show_marks_trained_tokens_boundaries_and_padding(tmp_path, capsys):
    path = chat_file(tmp_path, [chat("hi", "yo", "⟦", "ok"), chat("\x1b", "b")])
    assert shown(capsys, *JOB, "--training.dataset", path).splitlines()[2:] == [
        "── conversation 1: tokens 0 to 28, 6 trained ──",
        *("<u>hi$", "<a>⟦yo$⟧", r"<u>\u27e6$", "<a>⟦ok$⟧", ""),
        "── conversation 2: tokens 29 to 40, 2 trained ──",
        *(r"<u>\x1b$", "<a>⟦b$⟧", ""),
        "── padding: tokens 41 to 63 ──",
    ]
    path = write(tmp_path / "a.jsonl", jsonl(["abc", "defgh"]))
    text = ("--training.seq_len 6 --training.dataset", path)
    assert shown(capsys, *text).splitlines()[3:] == ["a⟦bc<eos>def⟧"]
    assert shown(capsys, *text, "--model.document_masking").splitlines()[3::2] == [
        "a⟦bc<eos>⟧",
        "d⟦ef⟧",
    ]


def test_show_lists_the_tokens_that_a_step_trains_on(tmp_path, capsys):
    text, talk = write(tmp_path / "a.jsonl", jsonl(documents(99))), chat_file(tmp_path, CHATS)
    job = (*JOB, *mixture(tmp_path, {"path": str(text)}, {"path": str(talk)}))
    fields = batches(corpus(*job), 9)[0][8]
    for row, source in ((2, text), (3, talk)):
        out = shown(capsys, *job, f"--training.global_batch_size 4 --step 9 --row {row} --tokens")
        lines = [line.split() for line in out.splitlines() if line.startswith("  ")][1:]
        listed = [[int(x[2]), NONE if x[3] == "-" else int(x[3]), int(x[1])] for x in lines]
        assert listed == fields[:, row].T[: len(listed)].tolist() and len(listed) > 50
        assert out.startswith(f"Step 9, row {row} of 4, from {source}.")
    with pytest.raises(ConfigError, match="--row 2 is not among a step's 2 sequences"):
        shown(capsys, *job, "--row 2")
