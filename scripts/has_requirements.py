"""Exit with 0 if this interpreter meets the requirements, and those of the extra in argv."""

import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

from packaging.requirements import Requirement

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
listed = project["dependencies"] + project["optional-dependencies"].get(sys.argv[1], [])
wanted = [each for each in map(Requirement, listed) if not each.marker or each.marker.evaluate()]
sys.exit(not all(each.specifier.contains(version(each.name), prereleases=True) for each in wanted))
