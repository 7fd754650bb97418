"""Declares the keys of the [data] and [validation] sections."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from titanlite.config.section import Folder, Section, positive_or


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


class Validation(Section):
    """Loss and perplexity on held-out data."""

    enable: bool = False
    """Validate every freq steps, and after the last."""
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
    """The most sequences to score. It overrides steps."""
    steps: Annotated[int, positive_or("all")] = -1
    """How much to score, in global batches of training; -1 is all the data."""
    local_batch_size: PositiveInt | None = None
    """Unset: training.local_batch_size."""
    seq_len: PositiveInt | None = None
    """Unset: training.seq_len."""
    generate_samples: NonNegativeInt = 0
    """How many continuations of the prompt to log at each validation; without validation,
    after the last step."""
    prompt: str = ""
    """The text that those samples continue."""
