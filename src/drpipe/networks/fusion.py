"""For inference in torch: a convolution and its batch norm as one operation."""

from itertools import pairwise

from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval


def fuse_convolutions(model: nn.Module) -> None:
    """In place. Pairs layers by declaration order, so the caller must verify the outputs."""
    for parent in list(model.modules()):
        for (conv_name, convolution), (norm_name, norm) in pairwise(list(parent.named_children())):
            if (
                type(convolution) is nn.Conv2d
                and isinstance(norm, nn.BatchNorm2d)
                and convolution.out_channels == norm.num_features
            ):
                activation = getattr(norm, "act", nn.Identity())  # timm keeps it in the norm
                fused = nn.Sequential(fuse_conv_bn_eval(convolution, norm), activation)
                setattr(parent, conv_name, nn.Identity())
                setattr(parent, norm_name, fused)
