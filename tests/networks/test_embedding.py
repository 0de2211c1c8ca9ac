import numpy as np
import pytest
import safetensors.torch
import timm
import torch

from drpipe.errors import InputError
from drpipe.extraction.pipeline import Extraction
from drpipe.imaging.preprocess import open_crop, preprocess_image
from drpipe.networks import devices, pooling, weights
from drpipe.networks.devices import get_precision
from drpipe.networks.embedding import Embedding
from drpipe.networks.encoder import Encoder, EncoderRunner, build_encoder

MOBILENET = "mobilenetv2_100.ra_in1k"


@pytest.fixture(scope="module")
def crops(synthetic):
    return [
        preprocess_image(path.read_bytes())[0]
        for path in sorted((synthetic / "images").iterdir())[:3]
    ]


def compute_embeddings(crops, precision="float32", backbone=MOBILENET, file=None, **settings):
    spec = Embedding(backbone=backbone, **settings)
    return Extraction(spec, weights.load_pretrained(backbone, file), precision).run(crops)


def test_pooled_stages_match_timm(crops):
    model = timm.create_model(MOBILENET, pretrained=True, features_only=True).eval()
    images = torch.tensor(np.stack([open_crop(crop, 224) for crop in crops])) / 255
    config = model.pretrained_cfg
    pixels = (images - torch.tensor(config["mean"])) / torch.tensor(config["std"])
    with torch.no_grad():
        stages = [maps.flatten(2) for maps in model(pixels.permute(0, 3, 1, 2))[-3:]]
    parts = [(s.mean(2), s.amax(2), s.amin(2), s.std(2, correction=0)) for s in stages]
    reference = torch.cat([part for stage in parts for part in stage], 1).numpy()
    np.testing.assert_allclose(compute_embeddings(crops, mask=False), reference, atol=2e-3)


def test_skipping_corners_equals_masking_them_in_timms_attention():
    spec = Embedding(backbone="test_vit.r160_in1k", size=128, stages=(), skip_corners=True)
    encoder = build_encoder(spec, None).eval()
    model = timm.create_model(spec.backbone, img_size=128, num_classes=0).eval()
    model.load_state_dict(encoder.trunk.model.state_dict())
    is_inside = torch.tensor(np.hypot(*np.indices((8, 8)) - 3.5) < 4).flatten()
    attention_mask = torch.cat([torch.tensor([True]), is_inside])[None]
    pixels = torch.randn(1, 3, 128, 128, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        [(maps, token)] = encoder.trunk(pixels)
        expected = model.forward_features(pixels, attn_mask=attention_mask)[0]
    cells = maps[0].flatten(1).T
    torch.testing.assert_close(cells[is_inside], expected[1:][is_inside], atol=1e-3, rtol=0)
    torch.testing.assert_close(token[0], expected[0], atol=1e-3, rtol=0)
    assert not cells[~is_inside].any()
    with pytest.raises(InputError, match="not a plain ViT"):
        build_encoder(Embedding(backbone=MOBILENET, skip_corners=True), None)


def test_bfloat16_and_batching_hardly_change_an_embedding(crops):
    exact, approximate = compute_embeddings(crops), compute_embeddings(crops, "bfloat16")
    cosines = (
        (exact * approximate).sum(1)
        / np.linalg.norm(exact, axis=1)
        / np.linalg.norm(approximate, axis=1)
    )
    assert cosines.min() > 0.995
    np.testing.assert_allclose(compute_embeddings(crops[1:2]), exact[1:2], atol=1e-3)


def test_unavailable_or_incompatible_weights_raise_input_error(crops, tmp_path, monkeypatch):
    state = safetensors.torch.load_file(weights.download_weights(MOBILENET))
    del state["conv_stem.weight"]
    safetensors.torch.save_file(state, tmp_path / "partial.safetensors")
    with pytest.raises(InputError, match="Missing key"):
        compute_embeddings(crops, file=tmp_path / "partial.safetensors")
    with pytest.raises(InputError, match="no pretrained backbone 'nonet'"):
        weights.download_weights("nonet")
    with pytest.raises(InputError, match="no class token"):
        compute_embeddings(crops, pooling=("token",))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="Cannot download the weights"):
        weights.download_weights("test_byobnet.r160_in1k")


def test_a_backbone_missing_from_the_hub_reports_its_url():
    with pytest.raises(InputError, match=r"no weights for legacy_xception.*https://.*`weights`"):
        weights.download_weights("legacy_xception.tf_in1k")


def test_a_network_that_overflows_float16_runs_in_float32():
    trunk, images = torch.nn.Conv2d(3, 2, 1, bias=False), np.full((3, 4, 4, 3), 255, np.uint8)
    torch.nn.init.constant_(trunk.weight, 2**15)
    features = EncoderRunner(Encoder(trunk), 4, 1, "float16").extract(images)
    np.testing.assert_allclose(features, np.full((3, 2), 6 * 2**15), rtol=1e-3)


def test_pooling_excludes_the_background():
    maps, retina = torch.rand(1, 2, 4, 4), torch.zeros(1, 8, 8)
    retina[:, :4] = 1
    inside = maps[:, :, :2].flatten(2)
    expected = [inside.mean(2), inside.amax(2), inside.amin(2), inside.std(2, correction=0)]
    pooled = pooling.pool_stages([pooling.Stage(maps)], retina, ("mean", "max", "min", "std"))
    torch.testing.assert_close(pooled, torch.cat(expected, 1))


@pytest.mark.parametrize("side", [4, 9])
def test_top_pooling_averages_the_highest_cells(side):
    maps = torch.randn(2, 3, side, side, generator=torch.Generator().manual_seed(side))
    ranked = np.sort(maps.flatten(2).numpy())
    expected = np.hstack([ranked[..., -count:].mean(2) for count in (4, 32)])
    pooled = pooling.pool_stages([pooling.Stage(maps)], None, ["top4", "top32"])
    np.testing.assert_allclose(pooled, expected, atol=1e-6)


@pytest.mark.parametrize("name", ["mean", "max", "min", "std", "top4", "top32"])
@pytest.mark.parametrize("side", [7, 20])
def test_contributions_match_autograd(name, side):
    maps = torch.randn(1, 3, side, side, generator=torch.Generator().manual_seed(0))
    retina = (torch.arange(side) > 0).float().expand(1, side, side)
    pooling.pool_stages([pooling.Stage(maps.requires_grad_())], retina, [name]).sum().backward()
    cells = maps.grad * (maps - maps[..., 1:].mean((2, 3), keepdim=True))
    expected = torch.nn.functional.adaptive_avg_pool2d(cells, 8) * (side / 8) ** 2
    actual = pooling.compute_contributions([pooling.Stage(maps)], retina, [name], 8)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


def test_running_out_of_memory_halves_the_batch():
    encoder, images = Encoder(torch.nn.Conv2d(3, 2, 1)), np.ones((3, 4, 4, 3), np.uint8)
    expected = (runner := EncoderRunner(encoder, 4, 1, "float32")).extract(images)

    def limit_batch_size(_, inputs):
        if len(inputs[0]) > 1:
            raise torch.OutOfMemoryError

    with runner.encoder.register_forward_pre_hook(limit_batch_size):
        np.testing.assert_allclose(runner.extract(images), expected, atol=1e-5)
    assert runner.batch_size == 1


class Branching(torch.nn.Module):
    """Declares a convolution and a batch norm in fusible order, but runs them in parallel."""

    def __init__(self):
        super().__init__()
        self.convolution, self.norm = torch.nn.Conv2d(3, 3, 1), torch.nn.BatchNorm2d(3)

    def forward(self, pixels):
        return self.convolution(pixels) + 3 * self.norm(pixels)


def test_layers_are_fused_only_if_outputs_are_unchanged(crops):
    images = np.stack([open_crop(crop, 64) for crop in crops])
    spec = Embedding(backbone=MOBILENET)
    mobilenet = build_encoder(spec, weights.load_pretrained(MOBILENET, None).read())
    for encoder, is_fusible in (mobilenet, True), (Encoder(Branching()), False):
        expected = encoder.eval()(torch.from_numpy(images)).detach()
        runner = EncoderRunner(encoder, 64, 1, "float32")
        norms = [m for m in runner.encoder.modules() if isinstance(m, torch.nn.BatchNorm2d)]
        assert (not norms) == is_fusible
        np.testing.assert_allclose(runner.extract(images), expected, atol=2e-3)


@pytest.mark.parametrize(("is_native", "expected"), [(True, "bfloat16"), (False, "float32")])
def test_bfloat16_is_chosen_only_where_it_is_native(monkeypatch, is_native, expected):
    monkeypatch.delenv("DRPIPE_PRECISION", raising=False)
    monkeypatch.setattr(devices, "_has_gpu_driver", lambda: False)
    monkeypatch.setattr(devices, "_has_bfloat16_instructions", lambda: is_native)
    assert get_precision() == expected
