"""Makes `python -m titanlite` the same as the `titanlite` command."""

from titanlite.cli import main

if __name__ == "__main__":
    main()
