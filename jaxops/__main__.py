import os
import sys

if not __package__:  # Started by its path, which puts this folder where its parent should be.
    sys.path[0] = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))

from jaxops.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
