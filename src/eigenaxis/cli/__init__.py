"""The command line: argument parsing and printing. It computes no statistics."""

from eigenaxis.cli.commands import main

__all__ = ["main"]
