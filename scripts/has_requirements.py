"""Exit with 0 if this interpreter meets pyproject.toml's requirements, and those of the extra named in argv."""

import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

from packaging.requirements import Requirement

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
wanted = map(
    Requirement, project["dependencies"] + project["optional-dependencies"].get(sys.argv[1], [])
)
sys.exit(not all(each.specifier.contains(version(each.name), prereleases=True) for each in wanted))
