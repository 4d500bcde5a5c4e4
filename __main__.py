"""Makes `python -m dawam` the same as the command `dawam`."""

from .frontends.cli.main import main

main()
