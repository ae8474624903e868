"""Fine-tunes distilgpt2 for a few steps with torch's AdamW and with ours, and prints the losses and step times."""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import fuselane as fl
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

MODEL = "distilbert/distilgpt2"
STEPS, LENGTH = 8, 128


def train(model: Any, update: Callable[[], Any], batches: torch.Tensor) -> tuple[list[float], float]:
    """The losses, and the median seconds of clipping and updating."""
    torch.manual_seed(0)
    losses, seconds = [], []
    for tokens in batches:
        model.zero_grad()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        losses.append(loss.item())
        start = time.perf_counter()
        update()
        if tokens.is_cuda:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return losses, statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--random-weights", action="store_true", help="download nothing, and learn the text's bytes")
    options = parser.parse_args()

    text = (Path(__file__).parents[1] / "LICENSE-APACHE").read_text()
    if options.random_weights:
        model, tokens = GPT2LMHeadModel(GPT2Config(n_layer=6)), list(text.encode())
    else:
        model = AutoModelForCausalLM.from_pretrained(MODEL)
        tokens = AutoTokenizer.from_pretrained(MODEL)(" ".join(text.split()), verbose=False).input_ids
    batches = torch.tensor(tokens[: STEPS * LENGTH], device=options.device).view(STEPS, 1, LENGTH)
    theirs, ours = (copy.deepcopy(model).to(options.device).train() for _ in range(2))

    plain = torch.optim.AdamW(theirs.parameters(), lr=1e-4, fused=True)
    updates = {
        "torch": (theirs, lambda: (torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0), plain.step())),
        "fuselane": (ours, fl.optim.AdamW(ours.parameters(), lr=1e-4, max_grad_norm=1.0).step),
    }
    for name, (own, update) in updates.items():
        losses, seconds = train(own, update, batches)
        print(f"{name:8} {seconds * 1e3:6.2f} ms a step, losses", *(f"{loss:.4f}" for loss in losses))


if __name__ == "__main__":
    main()
