"""`torch.linalg` and its gradients, beside eager PyTorch."""

import pytest
import torch
from following_torch import Function
from operator_cases import check, named, normal, on
from torch import linalg

import tegula
import tegula.torch as poptorch


def well_conditioned(*shape):
    """Its rows are out of order, so that it needs pivoting."""
    return (normal(*shape) / 2 + 2 * torch.eye(*shape[-2:])).roll(1, -2)


def test_square_matrices():
    given = normal(3, 1, 5, 4)
    functions = named(linalg, "inv det slogdet matrix_exp cond") | {
        "solve": lambda a: linalg.solve(a, given * a[0, 0, 0]),
        "solve for vectors": lambda a: linalg.solve(a, a[..., 0].sin()),
        "solve from the right": lambda a: linalg.solve(a, given.mT, left=False),
        "solve by factors": lambda a: linalg.lu_solve(*linalg.lu_factor(a), given, adjoint=True),
        "triangular": lambda a: linalg.solve_triangular(a.roll(-1, -2), given.mT, upper=True, left=False),
        "unit triangular": lambda a: linalg.solve_triangular(a, given, upper=False, unitriangular=True),
        "negative power": lambda a: linalg.matrix_power(a, -2),
        "eigenvalues": lambda a: linalg.eigvalsh(a, "U"),
        "cholesky": lambda a: linalg.cholesky(a @ a.mT, upper=True),
        "solve by cholesky": lambda a: torch.cholesky_solve(given, a.roll(-1, -2).tril()),
        "invert by cholesky": lambda a: torch.cholesky_inverse(a.roll(-1, -2).triu(), True),
    }
    check(on(functions, well_conditioned(2, 5, 5)))


@pytest.mark.parametrize("shape", [(2, 3, 5), (5, 3)])
def test_oblong_matrices(shape):
    functions = named(linalg, "lu qr pinv svdvals matrix_rank") | {
        "nuclear norm": lambda a: linalg.matrix_norm(a, "nuc"),
        "reflectors": lambda a: a.detach().geqrf(),
        "complete": lambda a: linalg.qr(a.detach(), "complete"),
    }
    check(on(functions, well_conditioned(*shape)))


def test_singular_matrices():
    functions = {
        "pinv": lambda a: linalg.pinv(a.detach()),
        "rank": linalg.matrix_rank,
        "slogdet": lambda a: linalg.slogdet(a.detach()),
        "failures": lambda a: (linalg.inv_ex(a)[1] != 0, linalg.cholesky_ex(a)[1]),
    }
    check(
        on(
            functions,
            torch.tensor([[[1.0, 2], [2, 4]], [[0, 0], [0, 0]], [[0, 1], [0, 2]], [[2, 1], [1, 2]]]),
        )
    )


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (linalg.inv, "must be invertible"),
        (linalg.cholesky, "must be positive definite"),
        (lambda a: linalg.svdvals(a / 0), "not finite"),
        (lambda a: linalg.lu_solve(a, a[0].int() + 2, a), "a pivot"),
        (linalg.svd, "signs"),
        (lambda a: linalg.matrix_rank(a.double()), "cast it to float32"),
    ],
)
def test_failures_are_explained(function, words):
    with pytest.raises(tegula.Error, match=words):
        poptorch.inferenceModel(Function(function))(torch.ones(2, 2))


def test_a_multivariate_normal():
    def likelihood(mean, root):
        law = torch.distributions.MultivariateNormal(mean, root @ root.mT, validate_args=False)
        return law.log_prob(torch.ones(4, 1, 6)), law.entropy()

    check({"normal": (likelihood, normal(2, 6), well_conditioned(6, 6))})
