"""`python -m rlhf`, which is also what `accelerate launch -m rlhf` runs."""

from rlhf.cli import main

main()
