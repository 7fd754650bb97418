"""The [data] and [validation] sections."""

from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from titanlite.config.section import Section, positive_or


class Source(Section):
    """One [[data.sources]] table."""

    path: str
    """Whatever training.dataset takes."""
    weight: PositiveFloat = 1.0
    """This source's share of the samples, relative to the other weights."""
    text_column: str | None = None
    """Unset: data.text_column."""
    subset: str | None = None
    """A Hub dataset's subset."""
    split: str | None = None
    """A Hub dataset's split. Unset: train."""
    revision: str | None = None
    """A Hub dataset's branch, tag or commit."""


class Data(Section):
    """How the training data is read and ordered."""

    sources: list[Source] = Field(default_factory=list)
    """A weighted mixture, in place of training.dataset: tables with path, weight, text_column, subset, split and
    revision."""
    text_column: str = "text"
    """The column or field that holds a document."""
    subset: str | None = None
    """The subset of training.dataset, if that is on the Hub."""
    split: str | None = None
    """Its split. Unset: train."""
    revision: str | None = None
    """Its branch, tag or commit."""
    shuffle: bool = True
    """Visit the samples in a new random order every epoch."""
    separator_id: NonNegativeInt | None = None
    """The id that ends each document in .npy token files. Only model.document_masking needs it."""
    allow_changes: bool = False
    """Resume although the sources, their weights, the tokenizer, seq_len or the seed differ from the checkpoint's."""
    cache_folder: str | None = None
    """Where tokenized text is kept. Unset: titanlite under $XDG_CACHE_HOME or ~/.cache."""
    prefetch: NonNegativeInt = 4
    """Batches that a background thread keeps ready; 0 reads each on demand."""
    lanes: PositiveInt = 32
    """The most readers that share a streamed dataset. It sets the order, whatever the number of ranks."""
    retries: NonNegativeInt = 8
    """How often a failed read of a streamed file is tried again; 8 waits about a minute in all."""


class Validation(Section):
    """Loss and perplexity on held-out data."""

    enable: bool = False
    """Validate every freq steps, and after the last."""
    dataset: str | None = None
    """Whatever training.dataset takes. Unset: the held-out fraction, or the validation part of sample or c4."""
    dataset_path: str | None = None
    """Where a named dataset such as c4_validation lies."""
    text_column: str | None = None
    """Unset: data.text_column."""
    subset: str | None = None
    """A Hub dataset's subset. Unset: data.subset, if training reads the same dataset."""
    split: str | None = None
    """A Hub dataset's split. Unset: validation."""
    revision: str | None = None
    """A Hub dataset's branch, tag or commit. Unset: data.revision, if training reads the same dataset."""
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
    """How many continuations of the prompt to log at each validation; without validation, after the last step."""
    prompt: str = ""
    """The text that those samples continue."""
