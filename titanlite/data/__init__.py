"""From the user's files to batches whose order depends on the config alone. Nothing here imports torch."""

from titanlite.data.batch import Batch, make_batch
from titanlite.data.corpus import Corpus, open_data, open_validation
from titanlite.data.loader import Loader
from titanlite.data.state import merge_states
from titanlite.data.tokenizer import Tokenizer
from titanlite.data.tokenizer_loading import load_tokenizer
from titanlite.data.validation import HeldOut

__all__ = [
    "Batch",
    "Corpus",
    "HeldOut",
    "Loader",
    "Tokenizer",
    "load_tokenizer",
    "make_batch",
    "merge_states",
    "open_data",
    "open_validation",
]
