import pytest
import torch

from rl_server.training.encoder.low_rank import Factoriser, Sensitivity

UNIT = 2**-22


def change(residual, sensitivity, damping, coarseness):
    terms = Factoriser(residual, sensitivity, damping, damping).terms(coarseness, UNIT)
    multipliers, rows, left, columns, right = map(torch.from_numpy, terms)
    made = torch.zeros_like(residual)
    made[rows[:, None], columns] = UNIT * (multipliers.float() * left.T) @ right.float()
    return made


def test_bytes_go_to_what_the_policy_feels_and_not_to_what_is_large():
    torch.manual_seed(0)
    inputs, gradients = torch.randn(2, 400, 40)
    inputs[:, 20:] = gradients[:, 20:] = 0
    residual = torch.zeros(40, 40)
    residual[:20, :20], residual[20:, 20:] = 0.1, 0.5
    made = change(residual, Sensitivity(gradients, inputs, 0.25), 0.01, 0.01)
    assert (made[:20, :20] - 0.1).abs().max() < 0.02
    assert not made[20:, 20:].any()


@pytest.mark.parametrize("coarseness", [1e-2, 1e-3, 1e-4, 1e-5])
def test_no_step_is_so_fine_that_its_terms_are_lost(coarseness):
    torch.manual_seed(0)
    residual, felt = 0.1 * torch.randn(3, 80), Sensitivity(torch.randn(400, 3), torch.randn(400, 80), 1.0)
    assert (residual - change(residual, felt, 0.3, coarseness)).norm() < 0.1 * residual.norm()


def test_a_large_mean_does_not_hide_the_variation_of_a_wide_layers_inputs():
    """As after a convolution. Only some columns are coded, and they must stand in for the others."""
    torch.manual_seed(0)
    varied = torch.randn(500, 30) @ torch.randn(30, 3000) / 30**0.5
    residual, felt = 0.01 * torch.randn(2, 3000), Sensitivity(torch.randn(500, 2), 5 + varied, 1.0)
    left = residual - change(residual, felt, 1.0, 1e-3)
    assert (varied @ left.T).norm() < 0.1 * (varied @ residual.T).norm()


def test_a_policy_with_no_gradient_left_encodes_to_nothing():
    numb = Sensitivity(torch.zeros(9, 3), torch.zeros(9, 5), 0)
    assert Factoriser(torch.ones(3, 5), numb, 1, 1).terms(0.01, UNIT) is None
