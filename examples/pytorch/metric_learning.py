"""Learns an embedding for retrieval with the Proxy Anchor loss (Kim et al. 2020).

The loss compares the samples of a batch, and is still sliced exactly. The first epoch trains the
head alone, and fits. Memory runs out in the second, when the backbone is unfrozen.
"""

import batchfit
import common
import torch
import torch.nn.functional as F
from torch import Tensor, nn

EPOCHS, WIDTH, NEIGHBOURS = 5, 32, 10
SCALE, MARGIN = 32, 0.1

args = common.parse_arguments(__doc__, batch=180, steps=100, test_samples=10_000)
images, labels = common.load_fashion_mnist(args.data, "train")
test_images, test_labels = common.load_fashion_mnist(args.data, "t10k", args.test_samples)

# A small transformer over 49 patches stands where a pretrained network would.
blocks = [
    nn.TransformerEncoderLayer(WIDTH, 1, 8 * WIDTH, dropout=0, batch_first=True, norm_first=True)
    for _ in range(6)
]
backbone = nn.Sequential(nn.Linear(4 * 4, WIDTH), *blocks)
model = nn.Sequential(backbone, nn.Flatten(), nn.Linear(49 * WIDTH, 64)).to(args.device)
proxies = nn.Embedding(common.CLASSES, 64).to(args.device)


def embed(pictures: Tensor) -> Tensor:
    patches = F.pixel_unshuffle(pictures.to(args.device), 4).flatten(2).mT
    return F.normalize(model(4 * patches - 1))


def proxy_anchor(batch: tuple[Tensor, Tensor]) -> Tensor:
    similarity = embed(batch[0]) @ F.normalize(proxies.weight).T
    is_own = F.one_hot(batch[1].to(args.device), common.CLASSES).bool()
    pull = ((-SCALE * (similarity - MARGIN)).exp() * is_own).sum(0).log1p()
    push = ((SCALE * (similarity + MARGIN)).exp() * ~is_own).sum(0).log1p()
    return pull.sum() / is_own.any(0).sum() + push.mean()


optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
optimizer.add_param_group({"params": proxies.parameters(), "lr": 0.1})
# The loss has parameters of its own, so it is listed beside the model.
tuner = batchfit.Tuner([model, proxies], optimizer)
common.cap_memory(args)

steps_per_epoch = args.steps // EPOCHS
for epoch in range(1, EPOCHS + 1):
    backbone.requires_grad_(epoch > 1)
    for step in range(steps_per_epoch):
        chosen = torch.randint(len(images), (args.batch,))
        batch = images[chosen], labels[chosen]
        result = tuner.step(proxy_anchor, batch)
        if step == steps_per_epoch - 1:
            print(f"epoch {epoch}: loss {result.loss:.3f}, slices {result.slices}")

model.eval()
gallery = tuner.map(embed, test_images, output_device=None)


def find_neighbours(queries: Tensor) -> Tensor:
    # Each query's best match is itself.
    return torch.mm(queries, gallery.T).topk(NEIGHBOURS + 1).indices[:, 1:]


# The similarity matrix would take 380 MiB, but only a slice of its rows exists at a time.
neighbours = tuner.map(find_neighbours, gallery, name="search")
precision = (test_labels[neighbours] == test_labels[:, None]).float().mean().item()
common.report(tuner, f"precision at {NEIGHBOURS}", precision)
