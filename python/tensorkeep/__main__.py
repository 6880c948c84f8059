"""`python -m tensorkeep`: the command, for where it is not on PATH."""

from ._main import main

main()
