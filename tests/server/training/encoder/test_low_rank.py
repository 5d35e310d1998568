"""Tests the low-rank approximation of one residual, given synthetic K-FAC factors."""

import pytest
import torch

from rl_server.training.encoder.low_rank import Factoriser, FisherFactors

UNIT = 2**-22


def approximate(residual, fisher, damping, step_size):
    """Returns the sum of the terms that the factoriser chooses, as a dense matrix."""
    terms = Factoriser(residual, fisher, damping, damping).terms(step_size, UNIT)
    multipliers, rows, left, columns, right = map(torch.from_numpy, terms)
    approximation = torch.zeros_like(residual)
    approximation[rows[:, None], columns] = UNIT * (multipliers.float() * left.T) @ right.float()
    return approximation


def test_bytes_go_to_directions_with_fisher_information_and_not_to_the_largest():
    torch.manual_seed(0)
    inputs, gradients = torch.randn(2, 400, 40)
    inputs[:, 20:] = gradients[:, 20:] = 0
    residual = torch.zeros(40, 40)
    residual[:20, :20], residual[20:, 20:] = 0.1, 0.5
    approximation = approximate(residual, FisherFactors(gradients, inputs, 0.25), 0.01, 0.01)
    assert (approximation[:20, :20] - 0.1).abs().max() < 0.02
    assert not approximation[20:, 20:].any()


@pytest.mark.parametrize("step_size", [1e-2, 1e-3, 1e-4, 1e-5])
def test_no_step_is_so_fine_that_its_terms_are_lost(step_size):
    torch.manual_seed(0)
    residual, fisher = 0.1 * torch.randn(3, 80), FisherFactors(torch.randn(400, 3), torch.randn(400, 80), 1.0)
    assert (residual - approximate(residual, fisher, 0.3, step_size)).norm() < 0.1 * residual.norm()


def test_a_large_mean_does_not_hide_the_variation_of_a_wide_layers_inputs():
    """The inputs are like a convolution's outputs. Only some columns are coded, and must replace the rest."""
    torch.manual_seed(0)
    variation = torch.randn(500, 30) @ torch.randn(30, 3000) / 30**0.5
    residual, fisher = 0.01 * torch.randn(2, 3000), FisherFactors(torch.randn(500, 2), 5 + variation, 1.0)
    error = residual - approximate(residual, fisher, 1.0, 1e-3)
    assert (variation @ error.T).norm() < 0.1 * (variation @ residual.T).norm()


def test_a_policy_with_no_gradient_left_encodes_to_nothing():
    zero_fisher = FisherFactors(torch.zeros(9, 3), torch.zeros(9, 5), 0)
    assert Factoriser(torch.ones(3, 5), zero_fisher, 1, 1).terms(0.01, UNIT) is None
