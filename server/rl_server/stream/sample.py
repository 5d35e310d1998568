"""The recent states on which two policies are compared."""

from dataclasses import dataclass

import torch
from torch import Tensor

SAMPLE_SIZE = 1024


@dataclass(frozen=True)
class Sample:
    observations: Tensor
    masks: Tensor | None

    def __getitem__(self, rows: slice) -> "Sample":
        return Sample(self.observations[rows], None if self.masks is None else self.masks[rows])

    def filled_from(self, earlier: "Sample | None") -> "Sample":
        """Tops a small batch up. From a few states alone, the metric would miss most directions."""
        if earlier is None or (earlier.masks is None) != (self.masks is None):
            return self
        masks = (
            None if self.masks is None or earlier.masks is None else torch.cat([self.masks, earlier.masks])
        )
        return Sample(torch.cat([self.observations, earlier.observations]), masks)[:SAMPLE_SIZE]
