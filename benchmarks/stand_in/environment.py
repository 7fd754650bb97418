"""This module installs a CUDA build of torch, and builds the stand-in driver for it.

Both are kept in a virtual environment of their own, which takes about 6 GB. It is .cache/cuda,
unless TITANLITE_CUDA_ENV names another. Nothing here imports torch or needs more than the standard
library, so any Python that titanlite supports can run it.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
import venv
from dataclasses import dataclass
from pathlib import Path

from benchmarks.processes import PEER, ROOT, worker_variables

# The stand-in defines the functions that this torch calls, so the versions are exact.
TORCH = "torch==2.14.1"
PACKAGES = [TORCH, "torchao==0.18.0", PEER, "pytest"]
SOURCES = Path(__file__).with_name("driver")


@dataclass(frozen=True)
class StandIn:
    """A process runs on the stand-in if this interpreter starts it with these variables."""

    python: str
    variables: dict[str, str]
    folder: Path  # for the built driver, the compilers' caches and stored results


def prepare() -> StandIn:
    """Install and build whatever is missing."""
    if sys.platform != "linux" or not shutil.which("gcc"):
        sys.exit("The stand-in CUDA driver needs Linux and gcc.")
    if named := os.environ.get("TITANLITE_CUDA_ENV"):
        environment = Path(named).resolve()
        if not environment.exists():  # an existing environment is the user's, and stays as it is
            _install(environment)
    else:
        _install(environment := ROOT / ".cache" / "cuda")
    folder = environment / "stand-in"
    library = _build(_cuda_headers(environment), folder)
    variables = worker_variables() | {
        "LD_PRELOAD": str(library),
        "LD_LIBRARY_PATH": str(library.parent),
        "TRITON_LIBCUDA_PATH": str(library.parent),
        # The autotuner's choices are arbitrary here, so they must never reach a real run's cache.
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "CUDA_VISIBLE_DEVICES": "0",
    }
    # A pool of compiler processes takes longer to start than these few kernels take to compile.
    variables.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    return StandIn(str(environment / "bin" / "python"), variables, folder)


def _install(environment: Path) -> None:
    """Create the environment, or bring it up to date with the project's dependencies."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = [*PACKAGES, *project["dependencies"]]
    tested = (ROOT / "scripts" / "constraints.txt").read_text().splitlines()
    pins = [line for line in tested if not line.startswith(("torch==", "torchao=="))]
    stamp, wanted = environment / "installed.txt", "\n".join(requirements + pins)
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing {TORCH} for CUDA into {environment}, which takes 6 GB.", file=sys.stderr)
    venv.create(environment, with_pip=True, symlinks=True)
    constraints = environment / "constraints.txt"
    constraints.write_text("\n".join(pins))
    # Most of these modules are never imported, so compiling them ahead would only cost time.
    pip = [f"{environment}/bin/python", "-m", "pip", "install", "--quiet", "--no-compile"]
    if subprocess.run([*pip, "--constraint", str(constraints), *requirements]).returncode:
        sys.exit(f"The installation failed. Remove {environment} before you try again.")
    stamp.write_text(wanted)


def _cuda_headers(environment: Path) -> Path:
    """Find CUDA's headers, which come with Triton."""
    for packages in environment.glob("lib/python*/site-packages"):
        headers = packages / "triton" / "backends" / "nvidia" / "include"
        if headers.exists() and any(packages.glob(f"{TORCH.replace('==', '-')}[.+]*")):
            return headers
    sys.exit(
        f"{environment} is not a virtual environment with a CUDA build of {TORCH}. "
        "Set TITANLITE_CUDA_ENV to one that is, or to a folder that does not exist yet."
    )


def _build(headers: Path, folder: Path) -> Path:
    """Compile the driver, once for each version of its source, and return the library."""
    source = b"".join(each.read_bytes() for each in sorted(SOURCES.iterdir()))
    library = folder / f"driver-{hashlib.sha256(source).hexdigest()[:12]}" / "libcuda.so.1"
    if library.exists():
        return library
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built, nvml = Path(scratch, library.name), Path(scratch, "libnvidia-ml.so.1")
        # -Bsymbolic keeps calls between these files from going to NVIDIA's own libraries.
        flags = ["-shared", "-fPIC", "-O1", "-Wall", f"-Wl,-Bsymbolic,-soname,{library.name}"]
        sources = sorted(SOURCES.glob("*.c"))
        subprocess.run(["gcc", *flags, "-isystem", headers, *sources, "-o", built], check=True)
        nvml.symlink_to(library.name)
        for each in (nvml, built):  # the library comes last, so a run that finds it finds both
            each.replace(library.with_name(each.name))
    return library
