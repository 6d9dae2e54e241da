"""What is served: the two models of the `concurrent_models` scenario, as plain .pt2 files."""

from pathlib import Path

import torch

from examples.concurrent_models import MODELS, Chain


def save(model: torch.nn.Module, version: Path, width: int = 1) -> None:
    version.mkdir(parents=True)
    free_batch = ({0: torch.export.Dim.AUTO},)
    exported = torch.export.export(model, (torch.ones(2, width),), dynamic_shapes=free_batch)
    torch.export.save(exported, version / "model.pt2")


def save_both(folder: Path) -> dict[str, float]:
    """Returns what each must answer to an input of 1."""
    answers = {}
    for index, name in enumerate(MODELS):
        save(model := Chain(index + 1), folder / name / "1")
        answers[name] = model(torch.ones(1, 1))["y"].item()
    return answers
