"""`python -m dawam`."""

from .cli.main import main

main()
