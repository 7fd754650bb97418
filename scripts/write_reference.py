"""Writes train_configs/schema.json and the key tables of docs/configuration.md, or checks them."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from titanlite.config.reference import entries
from titanlite.config.schema import SECTIONS, Config

ROOT = Path(__file__).parents[1]
MARK = "<!-- scripts/write_reference.py writes the rest of this page. -->\n"


def reference_tables() -> str:
    lines = []
    for name, section in SECTIONS.items():
        lines += [
            "",
            f"### [{name}]",
            "",
            str(section.__doc__),
            "",
            "| key | takes | default | meaning |",
            "|---" * 4 + "|",
        ]
        lines += ["| `{}` | {} | `{}` | {} |".format(*entry) for entry in entries(name)]
    return "\n".join(lines) + "\n"


def json_schema() -> dict[str, Any]:
    schema = Config.model_json_schema()
    for section in schema["properties"].values():
        section.pop("default", None)  # each key states its own
    return schema | {"title": "titanlite job"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="change nothing")
    check = parser.parse_args().check
    page = ROOT / "docs/configuration.md"
    wanted = {
        ROOT / "train_configs/schema.json": json.dumps(json_schema(), indent=2) + "\n",
        page: page.read_text(encoding="utf-8").partition(MARK)[0] + MARK + reference_tables(),
    }
    stale = [
        path
        for path, text in wanted.items()
        if not path.exists() or path.read_text(encoding="utf-8") != text
    ]
    if check and stale:
        names = " and ".join(str(path.relative_to(ROOT)) for path in stale)
        remedy = "Run: python scripts/write_reference.py"
        sys.exit(f"The schema has changed since {names} was written. {remedy}")
    for path in stale:
        path.write_text(wanted[path], encoding="utf-8")


if __name__ == "__main__":
    main()
