"""`python -m tensorweld` is the `tensorweld` command."""

from tensorweld.cli import main

if __name__ == "__main__":
    main()
