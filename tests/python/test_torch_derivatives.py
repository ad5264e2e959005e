"""`autograd.grad` inside `forward`, and spectral norm, against eager PyTorch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from following_torch import Function
from torch import nn
from torch.autograd import grad
from torch.nn.utils import parametrizations

import tegula
import tegula.torch as poptorch


class Wrapped(nn.Module):
    def __init__(self, network, loss):
        super().__init__()
        self.network, self.loss = network, loss

    def forward(self, x):
        return poptorch.identity_loss(self.loss(self.network, x), "none")


def follow(make, loss, shape, accumulated=1):
    torch.manual_seed(0)
    ours = Wrapped(make(), loss)
    theirs, options = copy.deepcopy(ours), poptorch.Options()
    options.Training.gradientAccumulation(accumulated)
    optimizers = [torch.optim.SGD(model.parameters(), 0.05) for model in (ours, theirs)]
    trainer = poptorch.trainingModel(ours, options, optimizers[0])
    for rows in 4, 4, 6:
        x = torch.randn(rows, *shape)
        trainer(x)
        optimizers[1].zero_grad()
        for part in x.chunk(accumulated):
            (theirs(part.clone()) / accumulated).backward()
        optimizers[1].step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-3, atol=2e-5)


def penalty(critic, x):
    between = (0.3 * x + 0.7 * x.flip(0)).requires_grad_()
    scores = critic(between)
    (slope,) = grad(scores, between, torch.ones_like(scores), create_graph=True)
    return critic(x).mean() + (slope.flatten(1).norm(dim=1) - 1).square().mean()


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(context, x, factor):
        context.factor, y = factor, (factor * x).exp()
        context.save_for_backward(y)
        return y

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0] * context.factor, None


def hooked(x):
    y = x.tanh()
    y.register_hook(lambda gradient: 2 * gradient)
    return y


def overwritten(x):
    y = x.sigmoid() * 2
    y[:, 0] = x[:, 1].sin()
    y += x
    return y


MIDDLES = {
    "in place": lambda: nn.Sequential(nn.LeakyReLU(0.2, True), nn.Conv2d(4, 4, 1), nn.SiLU(True)),
    "batch norm": lambda: nn.Sequential(nn.BatchNorm2d(4), nn.GELU(), nn.BatchNorm2d(4), nn.GELU()),
    "frozen batch norm": lambda: nn.Sequential(nn.BatchNorm2d(4).eval(), nn.GELU()),
    "other norms": lambda: nn.Sequential(
        nn.GroupNorm(2, 4), nn.Tanh(), nn.LayerNorm(6), nn.InstanceNorm2d(4)
    ),
    "strides": lambda: nn.Sequential(
        nn.Conv2d(4, 4, 3, 2, 1, groups=2), nn.Softplus(), nn.ConvTranspose2d(4, 4, 3, 2, 1, 1), nn.ELU()
    ),
    "resampling": lambda: nn.Sequential(
        nn.AvgPool2d(3, 2, 1, count_include_pad=False),
        nn.Tanh(),
        nn.Upsample(size=(5, 7), mode="bilinear"),
        nn.ReplicationPad2d(1),
        nn.AdaptiveAvgPool2d(3),
        nn.Upsample(scale_factor=2),
    ),
    "log-sigmoid": nn.LogSigmoid,
    "max pooling": lambda: nn.Sequential(nn.MaxPool2d(3, 1, 1), nn.Tanh()),
    "attention": lambda: Function(lambda x: F.scaled_dot_product_attention(x, x.sin(), x, is_causal=True)),
    "custom function": lambda: Function(lambda x: Exp.apply(x, 0.5)),
    "hook": lambda: Function(hooked),
    "views": lambda: Function(overwritten),
    "spectral norm": lambda: nn.Sequential(
        nn.utils.spectral_norm(nn.Conv2d(4, 4, 1)), nn.Tanh(), parametrizations.spectral_norm(nn.Linear(6, 6))
    ),
}


@pytest.mark.parametrize("middle", MIDDLES)
def test_a_gradient_penalty(middle):
    def critic():
        return nn.Sequential(
            nn.Conv2d(2, 4, 3, padding=1), MIDDLES[middle](), nn.Flatten(), nn.Linear(144, 1)
        )

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        follow(critic, penalty, (2, 6, 6))


def test_a_penalty_through_a_recurrent_layer():
    def critic():
        return nn.Sequential(
            nn.LSTM(2, 3, batch_first=True, bidirectional=True), Function(lambda y: y[0][:, 1])
        )

    follow(critic, penalty, (3, 2))


def burgers(network, points):
    x, t = (column.requires_grad_() for column in (points[:, :1].clone(), points[:, 1:].clone()))
    u = network(torch.cat([x, t], 1))
    along_x, along_t = grad(u.sum(), (x, t), create_graph=True)
    (twice,) = grad(along_x.sum(), x, create_graph=True)
    return (along_t + u * along_x - 0.1 * twice).square().mean()


def perceptron():
    return nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))


@pytest.mark.parametrize("accumulated", [1, 2])
def test_second_derivatives(accumulated):
    follow(perceptron, burgers, (2,), accumulated)


@pytest.mark.parametrize("creates_graph", [False, True])
def test_an_inner_step_on_the_weights(creates_graph):
    def adapted(network, x):
        first, _, second = network
        weights = [*network.parameters()]
        inner = F.cross_entropy(network(x).flatten(1), torch.arange(len(x)) % 2)
        slopes = grad(inner, weights, create_graph=creates_graph)
        new = [weight - 0.5 * slope for weight, slope in zip(weights, slopes, strict=True)]
        hidden = F.conv2d(x, *new[:2], first.stride, first.padding, first.dilation, first.groups).tanh()
        return F.conv_transpose2d(hidden, *new[2:], second.stride, groups=2).square().mean()

    def network():
        return nn.Sequential(
            nn.Conv2d(4, 6, 2, 2, 1, 2, 2), nn.Tanh(), nn.ConvTranspose2d(6, 4, 2, 2, groups=2)
        )

    follow(network, adapted, (4, 6, 5))


def test_forces_in_inference():
    class Forces(nn.Module):
        def __init__(self):
            super().__init__()
            self.energy = perceptron()

        @torch.enable_grad()
        def forward(self, x):
            x = x.detach().requires_grad_()
            return -grad(self.energy(x).sum(), x)[0]

    model, x = Forces().eval(), torch.randn(5, 2)
    with torch.no_grad():
        torch.testing.assert_close(poptorch.inferenceModel(model)(x), model(x))


@pytest.mark.parametrize("dropout", [nn.Dropout(0.5), nn.Dropout1d(0.5)])
def test_the_gradient_has_the_forward_pass_s_mask(dropout):
    class Dropping(nn.Module):
        def __init__(self):
            super().__init__()
            self.dropout, self.scale = dropout, nn.Parameter(torch.ones(()))

        def forward(self, x):
            x = x * self.scale
            y = self.dropout(x)
            (slope,) = grad(y.sum(), x, create_graph=True)
            return y, slope, poptorch.identity_loss(slope * y, "mean")

    model, x = Dropping(), torch.rand(8, 16, 4) + 1
    y, slope, _loss = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), 0))(x)
    torch.testing.assert_close(y, slope * x)
    assert 0.3 < (y == 0).float().mean() < 0.7


def test_a_module_s_backward_hook_is_refused():
    network = perceptron()
    network[2].register_full_backward_hook(lambda _module, gradients, _given: (2 * gradients[0],))
    with pytest.raises(tegula.UnsupportedError, match="backward hook"):
        poptorch.trainingModel(Wrapped(network, penalty))(torch.randn(4, 2))


def per_sample_gradients(network, x):
    def loss(weights, row):
        return torch.func.functional_call(network, weights, row).square().sum()

    gradients = torch.vmap(torch.func.grad(loss), (None, 0))(dict(network.named_parameters()), x)
    return sum(each.square().mean() for each in gradients.values()) / 100


def unrecorded_slope(network, x):
    with torch.no_grad():
        slope = torch.vmap(torch.func.jacrev(network))(x)
    return (network(x) - slope[..., 0]).square().mean()


def laplacian(network, x):
    return torch.vmap(torch.func.hessian(network))(x).diagonal(0, 2, 3).sum(-1).sub(1).square().mean()


def pulled_back(network, x):
    y, pull_back = torch.func.vjp(network, x)
    return pull_back(y.cos())[0].square().mean()


@pytest.mark.parametrize(
    "loss",
    [
        lambda network, x: torch.vmap(torch.func.jacrev(network))(x).square().mean(),
        lambda network, x: torch.func.jvp(network, (x,), (x.cos(),))[1].square().mean(),
        per_sample_gradients,
        unrecorded_slope,
        laplacian,
        pulled_back,
    ],
)
def test_transforms_of_functions(loss):
    follow(lambda: nn.Sequential(nn.Linear(3, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 1)), loss, [3])


def test_per_sample_gradients_of_convolutions():
    def make():
        return nn.Sequential(nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.ReLU(inplace=True), nn.MaxPool2d(2))

    follow(make, per_sample_gradients, [1, 2, 6, 6])


def test_a_transform_of_a_recurrent_layer_is_refused():
    with pytest.raises(tegula.UnsupportedError, match="recurrent layer"):
        follow(lambda: nn.GRU(3, 3), lambda gru, x: torch.func.grad(lambda q: gru(q)[0].sum())(x).sum(), [3])
