"""Sums of discounted rewards, and how well a critic predicts them."""

import torch
from torch import Tensor


def discounted_sums(terms: Tensor, discounts: Tensor) -> Tensor:
    """Returns x, where x[t] = terms[t] + discounts[t] * x[t + 1]."""
    sums = [0.0]
    for term, discount in zip(terms.flip(0).tolist(), discounts.flip(0).tolist(), strict=True):
        sums.append(term + discount * sums[-1])
    return torch.tensor(sums[:0:-1], dtype=terms.dtype, device=terms.device)


def explained_variance(returns: Tensor, values: Tensor) -> float:
    """Returns 1 for a perfect critic, 0 for one no better than a constant, and less for a worse one."""
    total = float(returns.var(correction=0))
    return 1 - float((returns - values).var(correction=0)) / total if total else 0.0
