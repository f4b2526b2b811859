"""Fine-tune a chat model on demonstrations. It takes the flags of `rlhf sft`."""

import sys
from pathlib import Path

from rlhf.cli import main

DEFAULTS = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "demonstrations": str(Path(__file__).parent / "data" / "chat_demonstrations.jsonl"),
    "output_dir": "runs/sft",
    "learning_rate": 5e-5,
}

if __name__ == "__main__":
    main(["sft", *sys.argv[1:]], DEFAULTS)
