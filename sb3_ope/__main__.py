"""``python -m sb3_ope``."""

from sb3_ope.cli import main

main()
