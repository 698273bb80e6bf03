"""Answers questions about four garments in a square, such as "what is below top left".

The batch stays 256, so clipping, Adamax and the warm-up all see what they were tuned for.
"""

import batchfit
import common
import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDTH = 128
# Each question, with the place that it asks about. Places are numbered in reading order.
QUESTIONS = {
    "what is at top left": 0,
    "what is at top right": 1,
    "what is at bottom left": 2,
    "what is at bottom right": 3,
    "what is above bottom left": 0,
    "what is above bottom right": 1,
    "what is below top left": 2,
    "what is below top right": 3,
}
WORDS = sorted({word for question in QUESTIONS for word in question.split()})
TOKENS = torch.tensor([[WORDS.index(word) for word in question.split()] for question in QUESTIONS])
PLACES = torch.tensor(list(QUESTIONS.values()))


class Answerer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(len(WORDS), WIDTH)
        self.reader = nn.GRU(WIDTH, WIDTH, batch_first=True)
        features = nn.Conv2d(1, 24, 5), nn.ReLU(), nn.MaxPool2d(4), nn.Flatten()
        self.viewer = nn.Sequential(*features, nn.Linear(24 * 6 * 6, WIDTH), nn.LayerNorm(WIDTH))
        self.attention = nn.Linear(WIDTH, 4)
        self.answer = nn.Linear(WIDTH, common.CLASSES)

    def forward(self, regions: Tensor, question: Tensor) -> Tensor:
        seen = self.viewer(regions.flatten(0, 1)).unflatten(0, (-1, 4))
        asked = self.reader(self.words(question))[0][:, -1]
        attended = (self.attention(asked).softmax(1)[:, :, None] * seen).sum(1)
        logits: Tensor = self.answer(attended)
        return logits


def draw_batch(images: Tensor, labels: Tensor, count: int) -> dict[str, Tensor]:
    chosen, asked = torch.randint(len(images), (count, 4)), torch.randint(len(TOKENS), (count,))
    answer = labels[chosen[torch.arange(count), PLACES[asked]]]
    return {"regions": images[chosen], "question": TOKENS[asked], "answer": answer}


def predict(batch: dict[str, Tensor]) -> Tensor:
    # DataParallel moves each slice to the GPUs, if there are any.
    logits: Tensor = model(batch["regions"], batch["question"])
    return logits


def loss(batch: dict[str, Tensor]) -> Tensor:
    return F.cross_entropy(predict(batch), batch["answer"].to(args.device))


args = common.parse_arguments(__doc__, batch=256, steps=200, test_samples=5000)
train = common.load_fashion_mnist(args.data, "train")
test = draw_batch(*common.load_fashion_mnist(args.data, "t10k"), args.test_samples)

model = nn.DataParallel(Answerer().to(args.device))
optimizer = torch.optim.Adamax(model.parameters(), 5e-3)
warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.25, total_iters=args.steps // 10 + 1)
# The norm that is clipped is the whole batch's, once all slices are in.
tuner = batchfit.Tuner(model, optimizer, max_grad_norm=0.25)
common.cap_memory(args)

for step in range(args.steps):
    result = tuner.step(loss, draw_batch(*train, args.batch))
    if result.updated:
        warm_up.step()
    if step % 50 == 0:
        print(f"step {step}: loss {result.loss:.3f}, slices {result.slices}")

model.eval()
guesses = tuner.map(lambda batch: predict(batch).argmax(1), test)
common.report(tuner, "test accuracy", (guesses == test["answer"]).float().mean().item())
