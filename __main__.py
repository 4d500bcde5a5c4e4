"""`python -m dawam`."""

from .frontends.cli.main import main

main()
