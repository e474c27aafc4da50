"""Common idioms of PyTorch scripts, and random in-place operations through views, run by both libraries."""

import numpy as np
import pytest
import torch

import lamina


def make_random_tensor(L, *shape, seed=0):
    return L.from_numpy(np.random.default_rng(seed).normal(size=shape)).float()


def compute_accuracy(L):
    logits, labels = make_random_tensor(L, 9, 4), L.arange(9) % 4
    _, predicted = L.max(logits.data, 1)
    ranked = logits.topk(2, 1, True, True)[1].t()
    hits = ranked.eq(labels.view(1, -1).expand_as(ranked))
    confusion = L.zeros(4, 4, dtype=L.int64)
    for label, prediction in zip(labels, predicted, strict=True):
        confusion[label.long(), prediction.long()] += 1
    top2 = hits[:2].reshape(-1).float().sum(0, keepdim=True).mul_(100 / 9)
    return (predicted == labels).type(L.float).sum(), top2, confusion.diag() / confusion.sum(1)


def scatter_one_hot(L):
    return [L.zeros(10, dtype=L.float).scatter_(dim=0, index=L.tensor(3), value=1)]


def run_manual_gradient_descent(L):
    x = L.linspace(-2, 2, 50)
    powers, weights = x.unsqueeze(-1).pow(L.tensor([1, 2, 3])), make_random_tensor(L, 3).requires_grad_()
    for _ in range(5):
        (powers @ weights - L.sin(x)).pow(2).mean().backward()
        with L.no_grad():
            weights -= 0.05 * weights.grad
            weights.grad.zero_()
    return [weights]


def compute_fgsm_and_grad_cam(L):
    F = L.nn.functional
    image = make_random_tensor(L, 3, 8, 8).unsqueeze_(0)
    image.requires_grad = True
    feature_maps = F.relu(L.conv2d(image, make_random_tensor(L, 4, 3, 3, 3, seed=1) / 9), inplace=True)
    feature_maps.retain_grad()
    F.nll_loss(
        F.log_softmax(F.avg_pool2d(feature_maps, feature_maps.size()[2:]).flatten(1), dim=1), L.tensor([1])
    ).backward()
    importance, weighted = L.mean(feature_maps.grad, dim=[0, 2, 3]), feature_maps.detach()
    for channel in range(4):
        weighted[:, channel, :, :] *= importance[channel]
    heat_map = np.maximum(L.mean(weighted, dim=1).squeeze(), -1)
    heat_map /= L.max(heat_map.abs())
    return L.clamp(image + 0.1 * image.grad.data.sign(), 0, 1), heat_map


def apply_cut_mix_and_pruning(L):
    images, weight = make_random_tensor(L, 4, 3, 6, 6), L.nn.Parameter(make_random_tensor(L, 5, 7))
    images[:, :, np.int64(1) : 5, 2:4] = images[L.tensor([2, 0, 3, 1]), :, 1:5, 2:4]
    weight.data *= (weight.data.abs() > L.quantile(weight.data.abs(), 0.5)).float()
    L.add(images, 1, out=images)
    return np.float64(0.3) * images, weight


@pytest.mark.filterwarnings("ignore:__array_wrap__")
@pytest.mark.parametrize(
    "script",
    [
        compute_accuracy,
        scatter_one_hot,
        run_manual_gradient_descent,
        compute_fgsm_and_grad_cam,
        apply_cut_mix_and_pruning,
    ],
)
def test_idioms(script):
    for actual, expected in zip(script(lamina), script(torch), strict=True):
        np.testing.assert_allclose(actual.numpy(), expected.detach().numpy(), rtol=1e-4, atol=1e-6, strict=True)


STEPS = [
    lambda x, n: x[n % len(x) :],
    lambda x, n: x[..., :: 1 + n % 2],
    lambda x, n: x[None, n % len(x)],
    lambda x, n: x.transpose(0, -1),
    lambda x, n: x.reshape(-1),
    lambda x, n: x.detach(),
    lambda x, n: x.contiguous(),
    lambda x, n: x.flatten().clone(),
    lambda x, n: x.add_(n),
    lambda x, n: x[n % len(x)].mul_(-1)[None],
    lambda x, n: x.__setitem__(n % len(x), n),
    lambda x, n: x.__setitem__([0, -1], x[[-1, 0]] + 1),
    lambda x, n: x.__setitem__(x > n, -n),
    lambda x, n: x.new_tensor([x.sum().item()]),
]


@pytest.mark.parametrize("seed", range(40))
def test_random_changes_through_views(seed):
    def run_steps(L):
        rng, tensors = np.random.default_rng(seed), [L.arange(24.0).view(2, 3, 4) * 1]
        for step, choice, n in rng.integers(0, 1000, (25, 3)).tolist():
            if (result := STEPS[step % len(STEPS)](tensors[choice % len(tensors)], n % 20)) is not None:
                tensors.append(result)
        return [x.tolist() for x in tensors]

    assert run_steps(lamina) == run_steps(torch)
