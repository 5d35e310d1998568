import torch
from torch import nn

from rl_server.training.model import fast_layers


def test_the_layers_that_avoid_mkl_give_torchs_own_outputs_and_gradients(monkeypatch):
    monkeypatch.setattr(fast_layers, "_MKL_IS_SLOW", True)
    torch.manual_seed(0)
    fast, plain = fast_layers.Linear(256, 128), nn.Linear(256, 128)
    plain.load_state_dict(fast.state_dict())
    inputs, upstream = (5 * torch.randn(128, 256)).requires_grad_(), torch.randn(128, 128)
    outputs = fast_layers.Tanh()(hidden := fast(inputs)), plain(inputs).tanh()
    assert ("ToDense" in hidden.grad_fn.name(), "Sigmoid" in outputs[0].grad_fn.name()) == (True, True)
    gradients = [
        torch.autograd.grad(each, [inputs, *layer.parameters()], upstream)
        for each, layer in zip(outputs, (fast, plain), strict=True)
    ]
    torch.testing.assert_close(outputs[0], outputs[1], atol=1e-5, rtol=0)
    torch.testing.assert_close(gradients[0], gradients[1], atol=1e-3, rtol=0)
