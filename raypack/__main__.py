"""Runs the command for `python -m raypack`."""

from raypack.cli import main

if __name__ == "__main__":
    main()
