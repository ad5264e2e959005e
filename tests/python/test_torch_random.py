"""Random numbers in `forward`: their distributions, their independence, and the bits that they keep."""

import copy
import math

import pytest
import torch
import torch.distributions as D
import torch.nn.functional as F
from following_torch import Function
from torch import nn

import tegula
import tegula.torch as poptorch

COUNT = 20000


def seeded(seed=1):
    return poptorch.Options().randomSeed(seed)


def drawn(function, *args):
    return poptorch.inferenceModel(Function(function), seeded())(*args)


def assert_alike(ours, theirs, name=""):
    """Kolmogorov and Smirnov's test of two samples, which equal distributions fail once in 100,000 times."""
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), name
    ours, theirs = (x.flatten().double().sort().values for x in (ours, theirs))
    points = torch.cat([ours, theirs])
    gap = (
        torch.searchsorted(ours, points, right=True) - torch.searchsorted(theirs, points, right=True)
    ).abs()
    assert gap.max() / len(ours) < 2.47 * math.sqrt(2 / len(ours)), name


def plain_draws(x):
    return {
        "rand": torch.rand(x.shape),
        "bf16": torch.rand_like(x, dtype=torch.bfloat16),
        "randn": torch.randn(100, COUNT // 100),
        "randn_like": torch.randn_like(x),
        "uniform_": x.clone().uniform_(-3, 5),
        "normal_": torch.empty_like(x).normal_(2, 3),
        "normal": torch.normal(x, 2 * x),
        "normal of a mean": torch.normal(x, 0.5),
        "normal of numbers": torch.normal(1.0, 2.0, x.shape),
        "randint": torch.randint(7, x.shape),
        "wide randint": torch.randint(-(2**50), 2**52, x.shape),
        "randint_like": torch.randint_like(x, 3, 9),
        "random_": torch.empty_like(x, dtype=torch.uint8).random_(),
        "random_ from": torch.empty_like(x).random_(-2, 2),
        "bernoulli": torch.bernoulli(x),
        "bernoulli_": torch.empty_like(x, dtype=torch.bool).bernoulli_(0.9),
        "bernoulli_ of a tensor": torch.empty_like(x).bernoulli_(x),
        "exponential_": torch.empty_like(x).exponential_(3),
        "geometric_": torch.empty_like(x).geometric_(0.2),
        "cauchy_": torch.empty_like(x).cauchy_(1, 2),
        "log_normal_": torch.empty_like(x).log_normal_(0.5, 0.7),
        "rrelu": F.rrelu(x - 1, training=True),
        "rrelu at rest": F.rrelu(x - 1),
        "alpha_dropout": F.alpha_dropout(x, 0.3, True).mul(64).round(),
        "feature_alpha_dropout": F.feature_alpha_dropout(x.view(100, -1, 1), 0.3, True).mul(64).round(),
        "gumbel_softmax": F.gumbel_softmax(torch.stack([x, -x], 1), 0.7)[:, 0],
        "hard gumbel_softmax": F.gumbel_softmax(torch.stack([x, -x], 1), hard=True)[:, 0].round(),
    }


def distributions(x):
    unchecked = {"validate_args": False}
    return {
        "Normal": D.Normal(x, x, **unchecked).rsample(),
        "Uniform": D.Uniform(x, 3 * x, **unchecked).rsample(),
        "Laplace": D.Laplace(x, x, **unchecked).rsample(),
        "Exponential": D.Exponential(x, **unchecked).rsample(),
    }


def orders_and_shapes(x):
    weights, shapes = (
        torch.tensor([1.0, 0, 5, 2]) + 0 * x[:, None],
        torch.tensor([0.3, 1, 20]) + 0 * x[:, None],
    )
    return {
        "randperm": torch.randperm(COUNT),
        "randperm's steps": torch.randperm(COUNT).diff(),
        "multinomial": torch.multinomial(weights, 1),
        "with replacement": torch.multinomial(weights[0], COUNT, True),
        "without replacement": (torch.multinomial(weights, 2) * torch.tensor([4, 1])).sum(1),
        **dict(zip("abc", torch._standard_gamma(shapes).unbind(1), strict=True)),
        "Dirichlet": torch._sample_dirichlet(shapes)[:, 0],
    }


@pytest.mark.parametrize("function", [plain_draws, distributions, orders_and_shapes])
def test_draws_are_distributed_as_in_pytorch(function):
    torch.manual_seed(0)
    x = torch.full((COUNT,), 0.25)
    ours, theirs = drawn(function, x), function(x)
    for name in theirs:
        assert_alike(ours[name], theirs[name], name)


def test_the_gradients_of_gamma_and_beta_samples_are_pytorchs():
    """PyTorch's are approximations too."""
    torch.manual_seed(0)
    a, b = torch.tensor([0.1, 0.5, 1, 3, 30, 500])[torch.randint(6, (2, 500))]
    gamma, beta = D.Gamma(a, 1).sample().clamp(min=1e-30), D.Beta(a, b).sample().clamp(1e-30, 1 - 1e-5)
    model = Function(
        lambda a, b, x, y: (torch._standard_gamma_grad(a, x), torch._dirichlet_grad(y, a, a + b))
    )
    given = a, b, gamma, beta
    for ours, theirs in zip(
        poptorch.inferenceModel(model)(*given), model(*(x.double() for x in given)), strict=True
    ):
        torch.testing.assert_close(ours.double(), theirs, rtol=0.02, atol=1e-30)


def test_normal_numbers_have_their_tails_and_uniform_ones_stay_below_one():
    count = 2_000_000
    z, u = drawn(lambda x: (torch.randn(count) + x, torch.rand(COUNT, dtype=torch.bfloat16)), torch.zeros(1))
    for bound in 1, 2, 3, 4:
        expected = count * math.erfc(bound / math.sqrt(2)) / 2
        for side in z, -z:
            assert abs((side > bound).sum() - expected) < 4.5 * math.sqrt(expected)
    assert u.min() == 0 and u.max() < 1


def test_nodes_steps_replicas_and_neighbours_are_independent():
    options = seeded().replicationFactor(2).deviceIterations(2)
    model = Function(lambda x: torch.stack([torch.randn_like(x), torch.rand_like(x), torch.randn_like(x)], 1))
    executor = poptorch.inferenceModel(model, options)
    samples = torch.cat([executor(torch.zeros(4, COUNT)).flatten(0, 1) for _ in range(2)])
    samples = torch.cat([samples, samples[:1].roll(1), samples[:1].roll(64), samples[:1] ** 2])
    assert (samples.corrcoef() - torch.eye(len(samples))).abs().max() < 4.5 / math.sqrt(COUNT)


def test_a_number_follows_its_place_in_the_whole_batch():
    model = Function(lambda x: (torch.randn_like(x), torch.rand_like(x), torch.randint(1000, x.shape)))
    x = torch.zeros(6, 1111)
    whole, halves, other = (
        poptorch.inferenceModel(model, options)(x)
        for options in (seeded(), seeded().replicationFactor(2).useIpuModel(True), seeded(2))
    )
    assert all(map(torch.equal, whole, halves)) and not any(map(torch.equal, whole, other))


class Variational(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = (
            nn.Linear(6, 8),
            nn.Sequential(nn.Linear(4, 9), nn.RReLU(), nn.Linear(9, 6)),
        )
        self.recomputes = False

    def forward(self, x):
        mean, log_deviation = self.encoder(x).chunk(2, 1)
        z = mean + log_deviation.exp() * torch.randn_like(mean)
        if self.recomputes:
            z = poptorch.recomputationCheckpoint(z)
        return F.mse_loss(self.decoder(F.gumbel_softmax(z, hard=True) + z), x.clone().uniform_() * x)


def test_a_recomputation_draws_the_same_numbers():
    torch.manual_seed(0)
    plain, x = Variational(), torch.randn(8, 6)
    recomputing = copy.deepcopy(plain)
    recomputing.recomputes = True
    for model in plain, recomputing:
        options = seeded()
        options.Training.gradientAccumulation(2)
        executor = poptorch.trainingModel(model, options, torch.optim.SGD(model.parameters(), 0.1))
        for _ in range(2):
            executor(x)
    assert all(map(torch.equal, plain.parameters(), recomputing.parameters()))


def test_verify_gives_pytorch_the_same_numbers():
    torch.manual_seed(0)
    report = poptorch.verify(Variational(), torch.randn(8, 6))
    assert not report and report.compared == 7


@pytest.mark.parametrize(
    ("function", "error", "words"),
    [
        (lambda x: torch.rand(3, generator=torch.default_generator), tegula.UnsupportedError, "generator"),
        (lambda x: x.clone().exponential_(-1), (tegula.InvalidError, RuntimeError), "rate|lambda"),
        (lambda x: torch.randint(3, 3, (3,)), (tegula.InvalidError, RuntimeError), "empty|less than"),
    ],
)
def test_bad_arguments_are_refused(function, error, words):
    with pytest.raises(error, match=words):
        drawn(lambda x: x + function(x), torch.ones(3))


def test_a_covariance_is_checked_on_the_devices():
    model = Function(
        lambda x, covariance: D.MultivariateNormal(x, covariance, validate_args=True).log_prob(2 * x)
    )
    executor, x, covariance = poptorch.inferenceModel(model), torch.ones(2), torch.tensor([[2.0, 1], [1, 3]])
    torch.testing.assert_close(executor(x, covariance), model(x, covariance))
    with pytest.raises(tegula.Error):
        executor(x, covariance.triu())


def test_poisson_draws_have_their_distribution():
    rates = torch.tensor([0, 0.3, 4, 9.9, 10, 37, 1e5])
    torch.manual_seed(0)
    counts = poptorch.inferenceModel(Function(torch.poisson))(rates.expand(8000, -1)).double()
    assert torch.equal(counts, counts.round()) and not counts[:, 0].any()
    for rate, drawn in zip(rates[1:].double(), counts.T[1:], strict=True):
        points = (rate + rate.sqrt() * torch.linspace(-3, 3, 25)).floor().clamp(min=0)
        assert (
            (drawn <= points[:, None]).double().mean(1) - torch.igammac(points + 1, rate)
        ).abs().max() < 0.02
