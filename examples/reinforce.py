"""Reinforcement learning on a toy reward: Lanewise draws the replies, and torch trains on them.

    pip install transformers
    python examples/reinforce.py [STEPS]

The reward is the share of a reply's characters that are digits. Each step draws a group of replies to each prompt,
makes those that beat their group's mean likelier, and hands the new weights to the engine.
"""

import sys

import torch
from transformers import AutoModelForCausalLM

from lanewise import Engine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The answer is", "She told me that it was"]
GROUP, TOKENS, RATE = 8, 8, 1e-4


def reward(text: str) -> float:
    return sum(map(str.isdigit, text)) / max(len(text), 1)


def main(steps: int) -> None:
    trainer = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    optimiser = torch.optim.Adam(trainer.parameters(), RATE)
    with Engine(MODEL, context=64, parallel=2 * GROUP, no_drafts=True, temperature=1.0) as engine:
        for step in range(steps):
            prompts = [prompt for prompt in PROMPTS for _ in range(GROUP)]  # equal prompts share one prefill
            seeds = [{"seed": step * len(prompts) + index} for index in range(len(prompts))]
            replies = engine.generate_batch(prompts, seeds, max_tokens=TOKENS, ignore_eos=True, progress=False)
            rewards = torch.tensor([reward(reply.text) for reply in replies]).view(-1, GROUP)
            print(f"step {step:2}: mean reward {rewards.mean():.2f}, {replies[0].text!r}", flush=True)

            for index, own in enumerate(rewards):
                group = replies[index * GROUP :][:GROUP]
                ids = torch.tensor([reply.prompt_token_ids + reply.token_ids for reply in group])
                logits = trainer(ids[:, :-1], logits_to_keep=TOKENS).logits
                logprobs = logits.log_softmax(-1).gather(-1, ids[:, -TOKENS:, None])[..., 0]
                advantages = (own - own.mean()) / (own.std() + 1e-6)
                (-advantages[:, None] * logprobs).mean().backward()
            optimiser.step()
            optimiser.zero_grad()
            engine.update_weights(trainer.named_parameters())


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 10)
