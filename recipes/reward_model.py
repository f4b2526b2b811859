"""Train a reward model on preference pairs. It takes the flags of `rlhf reward-model`."""

import sys
from pathlib import Path

from rlhf.cli import main

DEFAULTS = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "preferences": str(Path(__file__).parent / "data" / "chat_preferences.jsonl"),
    "output_dir": "runs/reward_model",
    "learning_rate": 5e-5,
}

if __name__ == "__main__":
    main(["reward-model", *sys.argv[1:]], DEFAULTS)
