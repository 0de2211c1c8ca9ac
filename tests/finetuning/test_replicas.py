import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from drpipe.finetuning.frozen_prefix import compile_frozen_prefix
from drpipe.finetuning.replicas import Replicas, set_training_mode
from drpipe.networks import architectures
from drpipe.networks.weights import load_pretrained
from drpipe.recipes.loading import load_recipe


@pytest.fixture(params=[1, 2])
def core_count(request):
    original = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(original)


def build_network(**settings):
    changes = [f"features.network.{key}={value}" for key, value in settings.items()]
    spec = load_recipe("fine-tuned", ["features.network.size=64", *changes]).features["network"]
    weights = load_pretrained(spec.backbone, None).read()
    return architectures.build_network(spec, (spec.size, spec.size, 3), 5, weights)


def test_threads_agree_with_a_loop_over_the_parts(core_count):
    network = build_network()
    set_training_mode(network, True)
    (reference := copy.deepcopy(network)).head = torch.nn.Identity()
    images = torch.randint(256, (9, 64, 64, 3), generator=torch.Generator().manual_seed(0))
    replicas = Replicas(network, 64, 2, torch.float32)
    assert ThreadPoolExecutor().submit(torch.get_num_threads).result() == core_count

    first, second = images.tensor_split(2)
    parts = [reference(first)]
    statistics = copy.deepcopy(dict(reference.trunk.named_buffers()))
    expected, actual = torch.cat([*parts, reference(second)]), replicas(images)
    torch.testing.assert_close(actual, expected, atol=1e-2, rtol=1e-2)
    torch.testing.assert_close(
        dict(network.trunk.named_buffers()), statistics, atol=1e-3, rtol=1e-3
    )
    for features in (actual, expected):
        features.square().mean().backward()
    ours, theirs = (
        torch.cat([p.grad.flatten() for p in model.trunk.parameters() if p.grad is not None])
        for model in (network, reference)
    )
    assert ours.dist(theirs) < 0.02 * theirs.norm()

    network.eval().head = torch.nn.Identity()
    with torch.no_grad():
        torch.testing.assert_close(replicas(images), network(images), atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize(
    ("settings", "is_compiled"),
    [
        ({}, True),
        ({"depth": "null"}, False),
        ({"backbone": "resnet18.a1_in1k", "stages": "[-2]", "depth": 2}, True),
        ({"backbone": "vit_small_patch14_dinov2.lvd142m", "stages": "[2]", "depth": 1}, False),
    ],
)
def test_a_frozen_sequence_runs_in_openvino_with_equal_results(settings, is_compiled):
    network = build_network(size=56, **settings)
    network.eval().head = torch.nn.Identity()
    compiled = compile_frozen_prefix(network, 56)
    assert (compiled is not network) == is_compiled
    images = torch.randint(256, (3, 56, 56, 3), generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(compiled(images), network(images), atol=1e-2, rtol=1e-2)
