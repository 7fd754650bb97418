"""Declares the keys of the [data] and [validation] sections."""

import os
import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from titanlite.config.section import Folder, Names, Section, positive_or


class Source(Section):
    """One [[data.sources]] table."""

    path: str
    """Whatever training.dataset takes."""
    weight: PositiveFloat = 1.0
    """This source's share of the samples, relative to the other weights."""
    text_column: str | None = None
    """Unset: data.text_column."""
    subset: str | None = None
    """A subset that the dataset's card declares."""
    split: str | None = None
    """A split of a Hub dataset or of a folder. Unset: train."""
    revision: str | None = None
    """A Hub dataset's branch, tag or commit."""


class Data(Section):
    """How the training data is read and ordered."""

    sources: list[Source] = Field(default_factory=list)
    """A weighted mixture, in place of training.dataset."""
    text_column: str = "text"
    """The column or field that holds a document: text, a list of token ids, or a conversation. If
    there is no column "text", "input_ids" is read, or else "messages" or "conversations"."""
    chat_template: str | None = None
    """The Jinja template that turns a conversation into text: a file, the template itself, or a
    model's folder or Hub id to take it from. Unset: the model's or the tokenizer's own."""
    subset: str | None = None
    """The subset of training.dataset, if its card declares any."""
    split: str | None = None
    """Its split, on the Hub or in a folder. Unset: train."""
    revision: str | None = None
    """Its branch, tag or commit on the Hub."""
    shuffle: bool = True
    """Visit the samples in a new random order every epoch."""
    token_dtype: (
        Literal["uint8", "uint16", "uint32", "uint64", "int16", "int32", "int64"] | None
    ) = None
    """The type of the ids in token files that have no header, as nanoGPT's and OLMo's have not."""
    separator_id: NonNegativeInt | None = None
    """The id that ends each document in token files. model.document_masking needs it for files
    that have no index or rows."""
    allow_changes: bool = False
    """Resume although the sources, their weights, the tokenizer, seq_len or the seed differ from
    the checkpoint's."""
    cache_folder: Folder | None = None
    """Where tokenized text is kept. Unset: titanlite under $XDG_CACHE_HOME or ~/.cache."""
    prefetch: NonNegativeInt = 4
    """Batches that a background thread keeps ready; 0 makes each on demand."""
    lanes: PositiveInt = 32
    """The most readers that share a streamed dataset. It sets the order, whatever the number of
    ranks."""
    retries: NonNegativeInt = 8
    """How often a failed read from the Hub or a URL is tried again; 8 waits about a minute in
    all."""


def _metric_name(name: str) -> str:
    if not re.fullmatch(r"[\w.+-]+", name):
        raise ValueError("it goes into metrics' names, so use only letters, digits and . _ + -")
    return name


class ValidationSet(Section):
    """One [[validation.sets]] table."""

    name: Annotated[str, AfterValidator(_metric_name)]
    """The set is logged as val_loss/NAME and bits_per_byte/NAME."""
    path: str
    """Whatever training.dataset takes."""
    text_column: str | None = None
    """Unset: validation.text_column."""
    subset: str | None = None
    """A subset that the dataset's card declares."""
    split: str | None = None
    """A split of a Hub dataset or of a folder. Unset: validation."""
    revision: str | None = None
    """A Hub dataset's branch, tag or commit."""


def _named_once(sets: list[ValidationSet]) -> list[ValidationSet]:
    names = [each.name for each in sets]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f'two sets have the name "{name}". Rename one')
    return sets


def _expand_home(entries: list[str]) -> list[str]:
    return [os.path.expanduser(each) for each in entries]


class Validation(Section):
    """Loss on held-out data, and scores on tasks."""

    enable: bool = False
    """Validate every freq steps, and after the last. Naming sets or tasks turns it on."""
    sets: Annotated[list[ValidationSet], AfterValidator(_named_once)] = Field(default_factory=list)
    """Held-out datasets that each get their own loss and bits per byte."""
    tasks: Annotated[Names, AfterValidator(_expand_home)] = Field(default_factory=list)
    """JSONL files of context, choices and answer, and the names or YAML files of tasks of
    lm-evaluation-harness. They are logged as task/NAME/METRIC."""
    task_limit: PositiveInt | None = None
    """Score only the first so many items of each task."""
    num_fewshot: NonNegativeInt | None = None
    """The solved examples before each item of the harness's tasks. Unset: each task's own."""
    dataset: str | None = None
    """Whatever training.dataset takes. Unset: the held-out fraction, or the validation part of
    sample or c4."""
    dataset_path: str | None = None
    """Where a named dataset such as c4_validation lies."""
    text_column: str | None = None
    """Unset: data.text_column."""
    subset: str | None = None
    """The dataset's subset. Unset: data.subset, if training reads the same dataset."""
    split: str | None = None
    """A split of a Hub dataset or of a folder. Unset: validation."""
    revision: str | None = None
    """A Hub dataset's branch, tag or commit. Unset: data.revision, if training reads the same
    dataset."""
    fraction: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of each training source that is held out, whether or not validation is enabled."""
    freq: PositiveInt = 10
    """Steps between validations."""
    samples: PositiveInt | None = None
    """The most sequences to score, of each set. It overrides steps."""
    steps: Annotated[int, positive_or("all")] = -1
    """How much to score, in global batches of training; -1 is all the data."""
    local_batch_size: PositiveInt | None = None
    """Unset: training.local_batch_size."""
    seq_len: PositiveInt | None = None
    """The length of held-out sequences, and the most tokens of a task's item. Unset:
    training.seq_len."""
    generate_samples: NonNegativeInt = 0
    """How many continuations of the prompt to log at each validation; without validation,
    after the last step."""
    prompt: str = ""
    """The text that those samples continue."""
