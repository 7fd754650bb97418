"""This module prepares real text for a study: the documentation of Python and of Linux.

Debian's packages python3-doc and linux-doc hold the reStructuredText sources, about 33 MB of them.
The text is that of the Python Software Foundation (PSF licence) and of the kernel's authors
(GPL-2.0), and none of it is in this repository.
"""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

PACKAGES = ("python3*", "linux-doc*")  # their folders under /usr/share/doc
SPLITS = ("validation", "test", *["train"] * 18)  # documents are dealt to these in turn


def read_documents(docs: Path) -> list[str]:
    """Return each distinct English document once, in an order that does not depend on its path."""
    texts = set()
    for package in PACKAGES:
        paths = list(docs.glob(f"{package}/html/_sources/**/*.rst.txt"))
        if not paths:
            raise SystemExit(
                f"{docs} has no {package}/html/_sources. Install Debian's python3-doc and "
                "linux-doc, or unpack them anywhere and name their usr/share/doc with --docs."
            )
        texts |= {each.read_text("utf-8") for each in paths if "translations" not in each.parts}
    return sorted(texts, key=lambda text: hashlib.sha256(text.encode()).digest())


def prepare(docs: Path, folder: Path, vocab_size: int) -> None:
    """Write text/SPLIT.jsonl and vocabulary.model into the folder, unless that has been done."""
    vocabulary = folder / "vocabulary.model"
    if vocabulary.exists():  # it is written last
        return
    splits: dict[str, list[str]] = {name: [] for name in SPLITS}
    for index, text in enumerate(read_documents(docs)):
        splits[SPLITS[index % len(SPLITS)]].append(json.dumps({"text": text}) + "\n")
    (folder / "text").mkdir(parents=True, exist_ok=True)
    for name, lines in splits.items():
        (folder / "text" / f"{name}.jsonl").write_text("".join(lines))
    flags = [f"--training.dataset={folder / 'text'}", f"--train-vocab={vocabulary}"]
    command = [sys.executable, "-m", "titanlite", "tokenize", f"--vocab-size={vocab_size}"]
    subprocess.run([*command, *flags], check=True, stdout=sys.stderr)
