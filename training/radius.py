"""Train the network that votes on an EDOF frame's blur: `python -m training.radius`."""

from collections import deque

import numpy as np
import torch
from numpy.random import Generator
from torch.nn.functional import binary_cross_entropy_with_logits

from napari_delad.engines.delad.radius import USUAL_SHARE, WORKING_RADIUS, Voter, pooled, reduced
from training.loop import optimise
from training.scenes import log_uniform
from training.waters import water

STEPS, BATCH, CROP, STOCK, STEPS_PER_FRAME = 10_000, 12, 56, 2000, 2.5
Example = tuple[torch.Tensor, list[float]]


def examples(rng: Generator) -> list[Example]:
    """One periodic frame at a few scales, each with the right vote."""
    radius, share = log_uniform(rng, 15, 90) if rng.random() < 0.7 else log_uniform(rng, 3, 150), 0
    if rng.random() < 0.2:
        radius, share = log_uniform(rng, 25, 130), log_uniform(rng, 0.05, 0.3)
        share = 1 if rng.random() < 0.25 else share
    side = int(np.clip(radius * 8 // 64, 3, 10)) * 64
    seen, found = water(rng, side, radius, share), []
    # A linear sweep looks like a narrower sinusoidal one.
    radius *= 0.8 if seen.sweep == "linear" and not share else 1
    for spread in (0.2, 0.3, 1):
        factor = np.clip(radius / WORKING_RADIUS * np.exp(rng.normal(0, spread)), 1, side / 24)
        small = reduced(seen.frame, factor)[0, 0]
        right = np.log(radius * len(small) / side / WORKING_RADIUS)
        found.append((small, [right, share, np.log((share or USUAL_SHARE) / USUAL_SHARE)]))
    return found


def crop(frame: torch.Tensor, rng: Generator) -> torch.Tensor:
    rows, columns = (rng.integers(len(frame), size=(2, 1)) + np.arange(CROP)) % len(frame)
    y, x = torch.meshgrid(*[torch.linspace(-1, 1, CROP)] * 2, indexing="ij")
    lighting = torch.tensor(rng.normal(0, 0.02, 4), dtype=torch.float32)
    lighting = 1 + torch.stack([y, x, y * y, x * x], -1) @ lighting
    return frame[rows][:, columns].rot90(int(rng.integers(4))) * lighting


def main() -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    rng, voter = np.random.default_rng(0), Voter()
    stock = deque((each for _ in range(100) for each in examples(rng)), STOCK)

    def losses() -> torch.Tensor:
        if rng.random() < 1 / STEPS_PER_FRAME:
            stock.extend(examples(rng))
        frames, rights = zip(*(stock[at] for at in rng.integers(len(stock), size=BATCH)), strict=True)
        radius, share, log_share = torch.tensor(rights, dtype=torch.float32).T
        votes, error = pooled(*voter(torch.stack([crop(frame, rng) for frame in frames])[:, None]))
        laplace = (votes[:, 0] - radius).abs() / error + error.log()
        kind = binary_cross_entropy_with_logits(votes[:, 1], share.sign(), reduction="none")
        level = (votes[:, 2] - log_share).abs() * share.sign()
        # A sharp frame has no radius to get right.
        return torch.stack([laplace * (share < 1), 2 * kind, 3 * level]).mean(1)

    optimise(voter, "radius", losses, torch.ones(3), STEPS)


if __name__ == "__main__":
    main()
