"""`lanewise train-drafter`: prompts, the target's replies to them, and a run from start to end."""
