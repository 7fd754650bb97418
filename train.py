"""Train from a checkout: `python train.py [flags]` or `torchrun … train.py [flags]`."""

import sys

from titanlite.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
