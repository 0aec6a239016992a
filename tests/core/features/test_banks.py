"""The bank of usual patches, and the limits of oddness."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from support.fits import scene
from support.weights import small

from ipumae.core.features import banks
from ipumae.core.features.novelty import most_oddness
from ipumae.core.models import build
from ipumae.util.data.samples import ArraySamples


def source_of(**fields):
    sizes = {"input_size": (32, 48), "depth": 4, **fields}
    return small(global_pool=False, classes=(), pool="summary", **sizes)


def scenes(count, seed=0):
    rng = np.random.default_rng(seed)
    return np.stack([np.tile(scene(rng), (1, 2, 1))[:, :48] for _ in range(count)]).astype("u1")


@torch.no_grad()
def tokens_of(weights, samples):
    return (
        build(weights.spec, weights.tensors).bank_tokens(torch.from_numpy(pixels(samples))).numpy()
    )


def pixels(samples):
    return np.stack([samples.read(n) for n in range(len(samples))])


@torch.no_grad()
def features_of(weights, images):
    return build(weights.spec, weights.tensors).features()({"images": torch.from_numpy(images)})


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.mark.parametrize("fields", [{}, {"depth": 1}, {"attention_pool": True}, {"registers": 2}])
def test_oddness_is_the_plain_formula_and_the_summary_stays(fields):
    plain, new = source_of(**fields), scenes(5, seed=1)
    source = banks.with_settled_bank(plain, [ArraySamples(scenes(40))], tokens_of)
    maps, tokens = [], tokens_of(plain, ArraySamples(new))
    for number, block in enumerate(plain.spec.vit.bank_blocks):
        centres, usual = (
            source.tensors[f"banks.{block}.{x}"].numpy() for x in ("centres", "usual")
        )
        distances = cdist(tokens[:, number].reshape(-1, 32), centres, "cosine")
        by_shelf = np.sort(distances.reshape(5, 96, 8, -1).min(3), 2)
        maps.append(by_shelf[..., :2].mean(2) / usual)
    oddness, found = np.mean(maps, 0), features_of(source, new).numpy()
    row, column = np.divmod(oddness.argmax(1), 12)
    assert np.exp(found[:, -3]) == pytest.approx(np.sort(oddness)[:, -3:].mean(1), rel=1e-3)
    assert found[:, -2:] == pytest.approx(np.c_[(column + 0.5) / 12, (row + 0.5) / 8])
    summary = features_of(plain, new).numpy()
    assert found[:, : summary.shape[1]] == pytest.approx(summary, abs=1e-5)
    assert found.shape[1] == source.spec.pooled_width


def test_an_image_of_the_bank_looks_no_more_usual_than_a_new_one():
    own = scenes(32)
    source = banks.with_settled_bank(source_of(), [ArraySamples(own)], tokens_of)
    new = features_of(source, scenes(200, seed=1))[:, -3]
    with torch.autocast("cpu", torch.bfloat16):
        in_16_bits = features_of(source, own)[:, -3].float()
    for found in (features_of(source, own)[:, -3], in_16_bits):
        assert -0.3 < (found.mean() - new.mean()) / new.std() < 0.8
    for name in (x for x in source.tensors if x.endswith("radii")):
        source.tensors[name] = torch.full_like(source.tensors[name], 1e-9)
        source.tensors[name.replace("radii", "signatures")] *= 0
    assert features_of(source, own)[:, -3].mean() < new.mean() - new.std()


def test_a_bank_is_kept_for_more_images_but_not_for_others(tmp_path):
    images, made = scenes(200), []

    def bank(*sets):
        def counted(weights, samples):
            made.append(len(samples))
            return tokens_of(weights, samples)

        found = banks.with_settled_bank(source_of(), list(map(ArraySamples, sets)), counted)
        return found.tensors.get("banks.4.centres")

    first = bank(images[:10], images[10:60])
    assert made == [10, 22]
    assert torch.equal(first, bank(images[150::-1], images[151:])) and len(made) == 2
    assert not torch.equal(first, bank(images[100:]))
    assert torch.equal(first, bank(images)), "the later bank serves too, but has no features stored"
    for path in tmp_path.rglob("*.safetensors"):
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert torch.equal(first, bank(images[:10], images[10:60]))
    assert bank(scenes(7, seed=2)) is None


@pytest.mark.parametrize(("count", "least"), [(20, 1), (60, 3), (600, 4)])
def test_the_limits_flag_the_share_that_was_asked_of_each_class(count, least):
    rng, flagged = np.random.default_rng(0), []

    def draw(said):
        return 3 * said + (1 + said) * rng.gumbel(size=len(said))

    for _ in range(300):
        said, new = np.arange(count) % 2, np.arange(400) % 2
        limits = np.array(most_oddness(draw(said), said, 3, 0.05))
        assert limits[2] == limits.max()
        flagged.append(np.bincount(new, draw(new) > limits[new]) / 2)
    assert least < np.mean(flagged) < 6 and np.mean(flagged, 0).max() < 8
