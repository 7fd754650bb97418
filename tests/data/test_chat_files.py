"""A conversation that other programs have stored is read as it was written."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chat_templates import talk
from chats import with_template
from data_helpers import corpus

from titanlite.data.chat_rows import read_chat
from titanlite.data.conversation_rows import USUAL, read_conversations
from titanlite.data.files import local_file
from titanlite.errors import ConfigError

PARTS = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}, *talk("assistant:Ho")]


def calling(**arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return [*talk("user:a"), {"role": "assistant", "content": "", "tool_calls": [call]}]


def rows_of(path):
    return list(read_conversations(local_file(str(path)), USUAL))


def read(path):
    return [read_chat(row.fields) for row in rows_of(path)]


def written(conversations):
    return [read_chat({"messages": each}) for each in conversations]


@pytest.mark.parametrize(
    "conversations",
    [
        [talk('user:Say "a"', "assistant:42", "user:null", "assistant:[1, 2]"), PARTS],
        [calling(x=1, y=None), PARTS],
        [calling(x="1"), calling(x=[2], z=0)],
    ],
    ids=["contents of two types", "messages with other fields", "arguments of two types"],
)
def test_what_datasets_stores_as_json_text_is_decoded(tmp_path, conversations):
    datasets = pytest.importorskip("datasets", minversion="4.7")
    rows = [{"messages": each} for each in conversations]
    dataset = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
    assert "Json" in str(dataset.features)
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path)
    for path in (tmp_path / "a.parquet", *tmp_path.glob("*.arrow")):
        assert read(path) == written(conversations)


def test_a_call_does_not_get_the_arguments_of_other_rows(tmp_path):
    conversations = [calling(x=1), calling(y=[0, None], z=False)]
    pq.write_table(pa.table({"messages": conversations}), path := tmp_path / "a.parquet")
    assert read(path) == written(conversations)


def test_messages_may_be_maps(tmp_path):
    messages, kind = talk("user:a", "assistant:"), pa.large_list(pa.map_(pa.string(), pa.string()))
    column = pa.array([[list(each.items()) for each in messages]], kind)
    pq.write_table(pa.table({"messages": column}), path := tmp_path / "a.parquet")
    assert read(path) == written([messages])


def test_a_record_of_another_kind_is_told_from_a_blank_one(tmp_path):
    records = [{"messages": PARTS, "id": 1}, {"Messages": None, "id": 2}, {"prompt": "a"}, {}]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert [row.unread for row in rows_of(path)] == [[], [], ["prompt"], []]


@pytest.mark.parametrize("flag", ["", "--data.text_column messages"])
def test_pythons_notation_in_a_csv_file_is_not_trained_on_as_text(tmp_path, flag):
    with open(path := tmp_path / "a.csv", "w") as file:
        csv.writer(file).writerows([["messages"], *[[PARTS]] * 50])  # as DataFrame.to_csv does
    with pytest.raises(ConfigError, match=r"a\.csv, row 1 \(line 2\): .* is not valid JSON"):
        corpus("--training.dataset", path, flag, *with_template())
