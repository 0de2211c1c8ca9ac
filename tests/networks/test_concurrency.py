from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

from drpipe.networks.backbones import Backbone


def test_a_backbone_never_returns_the_maps_of_another_thread():
    """The second call runs while the first is between its two tapped layers."""

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Identity(), nn.Identity()

        def forward_features(self, pixels):
            self.first(pixels)
            if not pixels.any():
                with ThreadPoolExecutor(1) as pool:
                    results.append(pool.submit(backbone, pixels + 1).result())
            self.second(pixels)

    backbone, results = Backbone(Network(), ["first", "second"]), []
    results.append(backbone(torch.zeros(1, 1, 1, 1)))
    assert [[stage.maps.item() for stage in stages] for stages in results] == [[1, 1], [0, 0]]
