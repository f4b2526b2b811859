"""Tune distilgpt2 to write positive film reviews, against a sentiment classifier.

    accelerate launch recipes/sentiment.py --learning_rate 5e-5

It takes every flag of `rlhf train`. The prompts are model-written openings of reviews.
"""

from pathlib import Path

from rlhf.cli import recipe

if __name__ == "__main__":
    recipe(
        model="distilbert/distilgpt2",
        prompts=str(Path(__file__).parent / "data" / "reviews.txt"),
        reward=["distilbert/distilbert-base-uncased-finetuned-sst-2-english:POSITIVE"],
        output_dir="runs/sentiment",
        iterations=50,
        max_new_tokens=16,
    )
