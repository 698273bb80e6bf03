"""Trains a classifier, and prunes half of its filters in two rounds.

One tuner serves every round. The ranking pass has a side effect, which `track` rolls back.
"""

import batchfit
import common
import torch
import torch.nn.functional as F
from torch import Tensor, nn

args = common.parse_arguments(__doc__, batch=512, steps=120, test_samples=10_000)
images, labels = common.load_fashion_mnist(args.data, "train")
test_images, test_labels = common.load_fashion_mnist(args.data, "t10k", args.test_samples)


def make_model(filters: int) -> nn.Sequential:
    first = nn.Conv2d(1, filters, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(filters, 16, 3), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(16 * 6 * 6, 10)).to(args.device)


def draw_batch() -> tuple[Tensor, Tensor]:
    chosen = torch.randint(len(images), (args.batch,))
    return images[chosen], labels[chosen]


def loss(batch: tuple[Tensor, Tensor]) -> Tensor:
    return F.cross_entropy(model(batch[0].to(args.device)), batch[1].to(args.device))


def add_importance(_layer: nn.Module, _inputs: object, output: Tensor) -> None:
    """Activation times gradient estimates what the loss would miss without a filter."""
    values = output.detach()

    def add(gradient: Tensor) -> None:
        importance[: values.shape[1]] += (values * gradient).sum((2, 3)).abs().sum(0)

    output.register_hook(add)


def prune(filters: int) -> nn.Sequential:
    importance.zero_()
    with model[2].register_forward_hook(add_importance):
        tuner.backward(loss, draw_batch(), name="rank")
    # The pass was for its hooks alone, and `step` would refuse to discard its gradients.
    model.zero_grad()

    kept, weights = importance.topk(filters).indices, model.state_dict()
    weights["0.weight"], weights["0.bias"] = weights["0.weight"][kept], weights["0.bias"][kept]
    weights["3.weight"] = weights["3.weight"][:, kept]
    pruned = make_model(filters)
    pruned.load_state_dict(weights)
    return pruned


model = make_model(48)
importance = torch.zeros(48, device=args.device)
# Without `track`, the slices of a failed attempt would be counted twice in the ranking.
tuner = batchfit.Tuner(model, torch.optim.Adam(model.parameters(), 5e-3), track=[importance])
common.cap_memory(args)

for filters in (48, 36, 24):
    if filters < 48:
        tuner.model = model = prune(filters)
        tuner.optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(args.steps // 3):
        tuner.step(loss, draw_batch())
    # The whole test set goes in, and `map` finds how much of it fits at once.
    guesses = tuner.map(lambda x: tuner.model(x.to(args.device)).argmax(1), test_images)
    accuracy = (guesses == test_labels).float().mean().item()
    print(f"{filters} filters: test accuracy {accuracy:.4f}")

common.report(tuner, "test accuracy", accuracy)
