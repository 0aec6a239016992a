"""Networks learn a planted mark, beside one that means nothing. The map must peak on the first."""

import numpy as np
import pytest
import torch
from support.marks import NETWORKS, marked, peaks_on, trained

from ipumae.core.evaluation.heatmaps import heatmaps
from ipumae.core.models import build
from ipumae.util.config.spec import ModelSpec


@pytest.mark.parametrize("name", NETWORKS)
def test_the_map_peaks_on_the_mark_that_decides(name):
    network = trained(name, "one")
    pixels, places, labels = marked(32, "one", seed=1000)
    with torch.no_grad():
        maps = heatmaps(network, pixels, labels)
    assert maps.shape == (32, 24, 32) and (maps.min(), maps.max()) == (0, 1)
    assert peaks_on(maps[labels > 0], places[labels > 0, 0]) >= 0.9


@pytest.mark.parametrize("name", NETWORKS)
def test_a_mark_is_no_evidence_for_the_class_that_lacks_it(name):
    pixels, places, labels = marked(32, "one", seed=1000)
    maps = heatmaps(trained(name, "one"), pixels[labels > 0], 0 * labels[labels > 0])
    assert peaks_on(maps, places[labels > 0, 0]) <= 0.2


@pytest.mark.parametrize("name", ["cls", "cnn"])
def test_with_several_labels_each_has_its_own_map(name):
    network = trained(name, "several")
    pixels, places, labels = marked(64, "several", seed=1000)
    both = labels.all(1)
    for label in (0, 1):
        maps = heatmaps(network, pixels[both], [label] * both.sum())
        assert peaks_on(maps, places[both, label]) >= 0.9


@pytest.mark.parametrize("name", ["mean", "cnn"])
def test_a_number_is_explained_whether_the_mark_raises_or_lowers_it(name):
    pixels, places, values = marked(48, "number", seed=1000)
    maps = heatmaps(trained(name, "number"), pixels, [0] * 48)
    for alike in (values[:, 0] < 0, values[:, 0] > 0):
        assert peaks_on(maps[alike], places[alike, 0]) >= 0.9


@pytest.mark.parametrize("model", ["test_convnext", "test_efficientnet", "test_mambaout"])
def test_a_map_depends_on_its_image_alone_and_the_network_is_left_as_it_was(model):
    spec = ModelSpec.of("classifier", timm_model=model, input_size=(48, 64), classes=("a", "b"))
    network = build(spec).train()
    before = {name: x.clone() for name, x in network.state_dict().items()}
    pixels = np.random.default_rng(0).integers(0, 256, (3, 48, 64, 3), np.uint8)
    maps = heatmaps(network, pixels, [0, 1, 0])
    with torch.inference_mode():
        alone = heatmaps(network, pixels[1:2] / np.float32(255), [1])
    np.testing.assert_allclose(alone[0], maps[1], atol=1e-3)
    assert abs(maps[0] - maps[2]).max() > 0.1
    assert network.training and all(x.grad is None for x in network.parameters())
    assert all(torch.equal(x, before[name]) for name, x in network.state_dict().items())
