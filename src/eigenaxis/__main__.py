"""``python -m eigenaxis`` is the command line."""

from eigenaxis.cli import main

if __name__ == "__main__":
    main(prog_name="eigenaxis")
