"""A torch training loop that saves its model and optimizer in the background.

    python examples/train.py checkpoints/

Stop it at any point and run it again: it resumes from the last checkpoint, and ends with exactly
the weights of an uninterrupted run. It uses a GPU if there is one.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

import float_array as fa


class Run:
    """A training run in which a small network learns a fixed function of random inputs."""

    def __init__(self, device: str = "cpu", width: int = 256) -> None:
        torch.manual_seed(0)
        self.device = torch.device(device)
        self.model = nn.Sequential(
            nn.Linear(32, width),
            nn.BatchNorm1d(width),
            nn.GELU(),
            nn.Dropout(0.1),
            nn.Linear(width, 1),
        ).to(self.device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=3e-3)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.998)
        self.step = 0

    def advance(self) -> torch.Tensor:
        x = torch.randn(128, 32, device=self.device)
        loss = nn.functional.mse_loss(self.model(x), x[:, :4].sin().sum(1, keepdim=True))
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.schedule.step()
        self.step += 1
        return loss.detach()

    def state(self) -> dict[str, Any]:
        """Return everything that is needed to resume training, without copying the tensors."""
        return {
            "step": self.step,
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "schedule": self.schedule.state_dict(),
            "random": self._random.get_rng_state(),
        }

    def resume(self, path: Path) -> None:
        saved = fa.load(path).to_nested()
        fa.to_torch(saved.pop("model"), out=self.model.state_dict())
        rest = fa.to_torch(saved)
        self.optimizer.load_state_dict(rest["optimizer"])
        self.schedule.load_state_dict(rest["schedule"])
        self._random.set_rng_state(rest["random"])
        self.step = rest["step"]

    @property
    def _random(self) -> Any:
        return torch.cuda if self.device.type == "cuda" else torch


def train(
    run: Run, folder: Path, steps: int, every: int, report: Callable[[str], object] = print
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # Saves are atomic, so the latest checkpoint file is always complete.
    if last := max(folder.glob("step-*.safetensors"), default=None):
        run.resume(last)
        report(f"resumed from {last}")
    saves = []
    while run.step < steps:
        loss = run.advance()
        if run.step % every == 0:
            saves.append(fa.save_async(run.state(), folder / f"step-{run.step:08}.safetensors"))
            report(f"step {run.step}: loss {loss.item():.4f}")
    for save in saves:
        save.result()  # raises if the save failed


def main() -> None:
    parser = argparse.ArgumentParser(description=str(__doc__).splitlines()[0])
    parser.add_argument("folder", type=Path, help="where the checkpoints go")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--every", type=int, default=100, help="steps between checkpoints")
    options = parser.parse_args()
    if options.every < 1:
        parser.error("--every is at least 1")
    run = Run("cuda" if torch.cuda.is_available() else "cpu")
    train(run, options.folder, options.steps, options.every)


if __name__ == "__main__":
    main()
