"""This command runs Python on the stand-in: `python -m benchmarks.stand_in ARGUMENTS`.

For example, `python -m benchmarks.stand_in -m titanlite train --compile.enable` trains on "cuda".
"""

import os
import sys

from benchmarks.stand_in.environment import prepare

if __name__ == "__main__":
    stand_in = prepare()
    os.execve(stand_in.python, [stand_in.python, *sys.argv[1:]], stand_in.variables)
