"""`python -m oarlock` is the `oarlock` command."""

from oarlock.cli import main

main()
