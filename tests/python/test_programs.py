"""Five programs from public reports, in miniature. Each is written once, and runs as the plain loop
with no limit, as the plain loop under a cap that kills it, and with batchfit under that cap."""

import batchfit
import pytest
import torch
import torch.nn.functional as F
from torch import nn


class Plain:
    """The calls of a tuner, as the loop that people write."""

    def __init__(self, model, optimizer, max_grad_norm=None, before_update=lambda: None, **_):
        self.model, self.optimizer = model, optimizer
        self.max_grad_norm, self.before_update = max_grad_norm, before_update

    def backward(self, loss_fn, batch, **_):
        loss = loss_fn(batch)
        (sum(loss.values()) if isinstance(loss, dict) else loss).backward()

    def step(self, loss_fn, batch, **_):
        self.optimizer.zero_grad()
        self.backward(loss_fn, batch)
        self.before_update()
        if self.max_grad_norm:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.max_grad_norm)
        self.optimizer.step()

    def step_coupled(self, embed_fn, loss_fn, batch):
        self.step(lambda whole: loss_fn(embed_fn(whole), whole), batch)

    def map(self, fn, batch):
        with torch.no_grad():
            return fn(batch)


def tuned(*arguments, **settings):
    return batchfit.Tuner(*arguments, max_wait_seconds=0, **settings)


def convnet(channels, outputs, *norm):
    layers = [
        nn.Conv2d(1, channels, 3, padding=1),
        *norm,
        nn.Tanh(),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
    ]
    return nn.Sequential(*layers, nn.Linear(4 * channels, outputs))


def filter_pruning(make, images):
    model, batch = convnet(16, 4), (images[:64], torch.arange(64) % 4)
    tuner = make(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))
    for channels in (16, 12):
        ranks = torch.zeros(channels)

        def rank(_module, _inputs, output, ranks=ranks):
            values = output.detach()

            def add(gradient):
                ranks.add_((gradient * values).sum((0, 2, 3)))

            output.register_hook(add)

        hook = model[1].register_forward_hook(rank)
        ranker = make(model, None, track=[ranks])
        ranker.backward(lambda b, net=model: F.cross_entropy(net(b[0]), b[1]), batch)
        hook.remove()
        kept = ranks.abs().topk(channels - 4).indices
        pruned = convnet(channels - 4, 4)
        pruned[0].load_state_dict(
            {name: value[kept] for name, value in model[0].state_dict().items()}
        )
        tuner.model = model = pruned
        tuner.optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for _ in range(3):
            tuner.step(lambda b, net=model: F.cross_entropy(net(b[0]), b[1]), batch)
    return model.state_dict(), ranks, tuner.map(model.eval(), images)


class Answerer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.reader = nn.Embedding(20, 8), nn.GRU(8, 16, batch_first=True)
        self.regions, self.answer = nn.Linear(12, 16), nn.Linear(16, 5)

    def forward(self, regions, question):
        joint = self.regions(regions).tanh() * self.reader(self.words(question))[0][:, -1:]
        return self.answer((joint.sum(2, keepdim=True).softmax(1) * joint).sum(1))


def question_answering(make, images):
    model = nn.DataParallel(Answerer())
    # The cap is on the host's memory, so the model stays there even where a GPU is present.
    model.cpu().device_ids = []
    optimizer = torch.optim.Adamax(model.parameters())
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.25, total_iters=4)
    tuner = make(model, optimizer, max_grad_norm=0.25)

    def loss(batch):
        logits = model(batch["regions"], batch["question"])
        return 5 * F.binary_cross_entropy_with_logits(logits, batch["answer"])

    for _ in range(6):
        batch = {
            "regions": images[:256, 0],
            "question": torch.randint(20, (256, 6)),
            "answer": torch.rand(256, 5),
        }
        tuner.step(loss, batch)
        warm_up.step()
    return model.state_dict()


def video_correspondence(make, images):
    model = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.Tanh(), nn.Flatten(2))
    tuner = make(model, torch.optim.Adam(model.parameters(), 1e-3))

    def losses(batch):
        frames, target, patch, theta = batch
        affinity = (model(frames).transpose(1, 2) @ model(target)).softmax(2)
        return {
            "cycle": F.mse_loss(
                affinity @ target.flatten(2).transpose(1, 2), frames.flatten(2).transpose(1, 2)
            ),
            "theta": 0.1 * F.mse_loss(model(patch).mean(2)[:, :3], theta),
        }

    batch = (images[:36], images[36:72], images[72:108, :, :4, :4], torch.rand(36, 3))
    for _ in range(4):
        tuner.step(losses, batch)
    with pytest.raises(RuntimeError, match="to have 1 channels, but got 2"):
        tuner.step(losses, (batch[0].expand(-1, 2, -1, -1), *batch[1:]))
    return model.state_dict()


def split_boxes(batch, first, count):
    images, boxes = batch
    inside = boxes[(boxes[:, 0] >= first) & (boxes[:, 0] < first + count)]
    return images[first : first + count], inside - F.pad(torch.tensor([first]), (0, 4))


def detector_pruning(make, images):
    norm = nn.BatchNorm2d(16)
    model = convnet(16, 5, norm).eval()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, nesterov=True)
    tuner = make(
        model,
        optimizer,
        before_update=lambda: norm.weight.grad.add_(0.01 * norm.weight.detach().sign()),
    )

    def losses(batch):
        predicted, boxes = model(batch[0]), batch[1]
        box = F.mse_loss(predicted[boxes[:, 0].long(), :4], boxes[:, 1:])
        return {"box": box, "object": F.softplus(predicted[:, 4]).mean()}

    for _ in range(4):
        # The later images have no boxes, so their slices' box loss is NaN.
        boxes = torch.cat([torch.randint(20, (30, 1)), torch.rand(30, 4)], 1)
        tuner.step(
            losses,
            (images[:64], boxes),
            split=split_boxes,
            samples=64,
            weight={"box": lambda b: len(b[1])},
        )
    return model.state_dict(), tuner.map(
        lambda x: model(F.interpolate(x, scale_factor=3)), images[:64]
    )


def metric_learning(make, images):
    model, proxies = convnet(16, 8), nn.Embedding(6, 8)
    tuner = make(
        [model, proxies], torch.optim.AdamW([*model.parameters(), *proxies.parameters()], 1e-2)
    )

    def proxy_loss(embeddings, batch):
        similarity = F.normalize(embeddings) @ F.normalize(proxies.weight).T
        is_own = F.one_hot(batch[1], 6)
        pull, push = (-8 * similarity).exp() * is_own, (8 * similarity).exp() * (1 - is_own)
        return pull.sum(0).log1p().mean() + push.sum(0).log1p().mean()

    for epoch in range(2):
        model[0].requires_grad_(epoch > 0)
        for _ in range(3):
            tuner.step_coupled(
                lambda b: model(b[0]), proxy_loss, (images[:180], torch.arange(180) % 6)
            )
    gallery = tuner.map(lambda x: F.normalize(model(x)), images)
    return (
        model.state_dict(),
        proxies.weight,
        tuner.map(lambda query: (query @ gallery.T).topk(4), gallery),
    )


@pytest.fixture
def _float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.usefixtures("_float64")
@pytest.mark.parametrize(
    "program",
    [filter_pruning, question_answering, video_correspondence, detector_pruning, metric_learning],
)
def test_a_program_that_crashes_under_a_cap_finishes_with_the_same_result(memory, program):
    images = torch.randn(600, 1, 12, 12)

    def run(make):
        torch.manual_seed(1)
        return program(make, images)

    expected = run(Plain)
    with memory.room(1 << 20):
        with pytest.raises(RuntimeError, match="can't allocate memory"):
            run(Plain)
        actual = run(tuned)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-9)
