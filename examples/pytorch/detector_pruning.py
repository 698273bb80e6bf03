"""Trains a detector of garments with sparse BatchNorm scales, and masks the weakest halfway.

The boxes of a batch are one table, so `split` cuts it. The sparsity term is added to the
gradients once a step, in `before_update`.
"""

import batchfit
import common
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import prune

SIDE, CELL = 64, 16
Scenes = tuple[Tensor, Tensor]
"""Pictures, and a row for each box: its picture, its class, and its centre's y and x."""


def draw_scenes(images: Tensor, labels: Tensor, count: int) -> Scenes:
    pictures, boxes = torch.zeros(count, 1, SIDE, SIDE), []
    for picture, row, column in (torch.rand(count, 2, 2) < 0.6).nonzero().tolist():
        chosen = int(torch.randint(len(images), ()))
        y, x = (32 * torch.tensor([row, column]) + torch.randint(9, (2,))).tolist()
        pictures[picture, :, y : y + 24, x : x + 24] = images[chosen, :, 2:-2, 2:-2]
        boxes.append([picture, int(labels[chosen]), y + 12, x + 12])
    return pictures, torch.tensor(boxes, dtype=torch.long).view(-1, 4)


def split(scenes: Scenes, first: int, count: int) -> Scenes:
    pictures, boxes = scenes
    inside = boxes[(boxes[:, 0] >= first) & (boxes[:, 0] < first + count)]
    return pictures[first : first + count], inside - torch.tensor([first, 0, 0, 0])


def losses(scenes: Scenes) -> dict[str, Tensor]:
    """Each cell predicts whether a centre lies in it, where, and of which class."""
    cells, boxes = model(scenes[0].to(args.device)), scenes[1].to(args.device)
    picture, row, column = boxes[:, 0], boxes[:, 2] // CELL, boxes[:, 3] // CELL
    found, has_centre = cells[picture, :, row, column], torch.zeros_like(cells[:, 0])
    has_centre[picture, row, column] = 1
    return {
        "object": 4 * F.binary_cross_entropy_with_logits(cells[:, 0], has_centre),
        "box": F.l1_loss(found[:, 1:3], boxes[:, 2:] % CELL / CELL),
        "class": F.cross_entropy(found[:, 3:], boxes[:, 1]),
    }


def add_sparsity() -> None:
    for scale in scales:
        assert scale.grad is not None
        scale.grad += 0.005 * scale.detach().sign()


def f1_score(pictures: Tensor, boxes: Tensor) -> float:
    """A detection is right if it has a box's cell and class, and its centre within 4 pixels."""
    cells = tuner.map(lambda x: model(x.to(args.device)), pictures)
    found = cells[boxes[:, 0], :, boxes[:, 2] // CELL, boxes[:, 3] // CELL]
    is_near = (found[:, 1:3] * CELL - boxes[:, 2:] % CELL).norm(dim=1) < 4
    is_right = (found[:, 0] > 0) & is_near & (found[:, 3:].argmax(1) == boxes[:, 1])
    return float(2 * is_right.sum() / (len(boxes) + (cells[:, 0] > 0).sum()))


args = common.parse_arguments(__doc__, batch=64, steps=220, test_samples=1000)
train = common.load_fashion_mnist(args.data, "train")
test = draw_scenes(*common.load_fashion_mnist(args.data, "t10k"), args.test_samples)

model, norms = nn.Sequential(), [nn.BatchNorm2d(width) for width in (32, 32, 64, 64)]
for inputs, norm, pool in zip((1, 32, 32, 64), norms, (4, 2, 2, 1), strict=True):
    model += nn.Sequential(nn.Conv2d(inputs, norm.num_features, 3, padding=1, bias=False), norm)
    model += nn.Sequential(nn.ReLU(), nn.MaxPool2d(pool))
model.append(nn.Conv2d(64, 3 + common.CLASSES, 1)).to(args.device)
scales = [norm.weight for norm in norms]
optimizer = torch.optim.Adam(model.parameters(), 0.01)
decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
# With BatchNorm, batchfit keeps the batch whole if it can. Any slices must not get too small.
tuner = batchfit.Tuner(model, optimizer, before_update=add_sparsity, min_slice=4)
common.cap_memory(args)

for step in range(args.steps):
    if step == args.steps // 2:
        for norm in norms:
            prune.l1_unstructured(norm, "weight", amount=0.25)
    scenes = draw_scenes(*train, args.batch)
    if tuner.step(losses, scenes, split=split, samples=args.batch).updated:
        decay.step()

model.eval()
common.report(tuner, "test F1", f1_score(*test))
