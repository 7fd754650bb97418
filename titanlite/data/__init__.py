"""Turns the user's files into batches, whose order depends on the config alone.

Nothing here imports torch. The data passes through these modules:
- sources.py reads the config. listing.py, splits.py and selection.py choose each source's files,
  probing.py tells what they hold, and files.py reads ranges of them, from a disk or a URL.
- formats.py lists the file formats, and is where a new one is added.
- opening.py makes a source an array of ids (tokens.py): text by tokenizing.py, and token files by
  shards.py. A Hub dataset becomes a stream (stream.py).
- Conversations are read by conversation_rows.py, rendered by chat.py, kept as in
  conversation_shards.py, and packed into sequences by conversations.py and bin_packing.py.
- loader.py and validation.py cut the ids into batches, in the order of order.py. state.py resumes.
"""

from titanlite.data.batch import Batch, make_batch
from titanlite.data.corpus import Corpus, open_data, open_sets, open_validation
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
    "open_sets",
    "open_validation",
]
