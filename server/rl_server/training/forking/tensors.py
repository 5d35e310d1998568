"""Copies the matching parts of tensors and layers. Call these without gradients."""

from torch import Tensor, nn

from rl_server.training.forking.axes import Match


def copy_rows(old: Tensor, new: Tensor, rows: Match) -> None:
    new[rows.new] = old[rows.old].to(new.device)


def copy_columns(old: Tensor, new: Tensor, columns: Match) -> None:
    new.zero_()
    new[:, columns.new] = old[:, columns.old].to(new.device)


def copy_layer(old: nn.Linear, new: nn.Linear, rows: Match, columns: Match) -> None:
    kept = new.weight[rows.new]
    copy_columns(old.weight[rows.old], kept, columns)
    new.weight[rows.new] = kept
    copy_rows(old.bias, new.bias, rows)


def copy_by_place(old: nn.Module, new: nn.Module) -> None:
    """Copies the corner that two tensors of one name share. The second axis is taken to be the inputs."""
    sources = old.state_dict()
    for name, target in new.state_dict().items():
        if (source := sources.get(name)) is not None and source.dim() == target.dim():
            corner = tuple(slice(min(sizes)) for sizes in zip(source.shape, target.shape, strict=True))
            target[corner[:1]].zero_()
            target[corner].copy_(source[corner])
