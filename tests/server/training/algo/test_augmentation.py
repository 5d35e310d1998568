import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

from rl_server.training.algo.augmentation import shift_pictures
from rl_server.training.model.preprocessor import InputLayout
from rl_shared.spaces.layout import Spaces


def shifted(shape, name="screen", pixels=2):
    """Returns 64 observations of a dot at (20, 30) in every channel, and a number, after shifting."""
    spaces = Spaces(Dict({"a": Box(0, 9, (1,)), name: Box(0, 255, shape, np.uint8)}), Discrete(2))
    (image,) = InputLayout.of(spaces.observations.starts(), "auto").images
    dot = torch.zeros(64, *image.shape)
    dot[..., 20, 30] = 255
    observations = torch.cat([torch.full((64, 1), 7.0), image.to_space_shape(dot).flatten(1)], dim=1)
    np.random.seed(0)
    shift_pictures(observations, [image], pixels)
    assert (observations[:, 0] == 7).all()
    return image.extract(observations)


@pytest.mark.parametrize("shape", [(48, 64, 3), (4, 48, 64), (2, 48, 64, 3), (48, 64)])
def test_all_channels_of_a_picture_move_together_by_a_few_pixels(shape):
    pictures = shifted(shape)
    assert (pictures == pictures[:, :1]).all()
    steps, rows, columns = pictures[:, 0].nonzero().T.tolist()
    assert steps == [*range(64)]
    assert ({*rows}, {*columns}) == ({*range(18, 23)}, {*range(28, 33)})


@pytest.mark.parametrize(
    "case",
    [{"shape": (32, 64, 3)}, {"shape": (48, 64), "name": "depth"}, {"shape": (48, 64, 3), "pixels": 0}],
    ids=["small", "no picture", "turned off"],
)
def test_other_images_stay_where_they_are(case):
    assert (shifted(**case)[..., 20, 30] == 255).all()
