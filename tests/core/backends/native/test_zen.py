"""The C kernels against plain formulas in float64, and in whole runs against torch's kernels."""

import functools
import itertools
import random

import pytest
import torch
from support import faults, ipumae, summary, tiny
from support.agreement import (
    TASKS,
    assert_close,
    assert_identical,
    needs_pipelining,
    needs_zen,
    twenty,
)
from support.processes import Job, commands
from support.small_runs import refusal, without_reports  # noqa: F401
from torch.nn import functional as F

from ipumae.core.backends.choice import make_backend
from ipumae.core.backends.native.processor import Processor, processor
from ipumae.core.backends.native.zen import install, layers, library
from ipumae.core.planning.plan import make_plan
from ipumae.util.config.request import read_request
from ipumae.util.process.ranks import Ranks

pytestmark = needs_zen
ZEN = ("--kernels", "zen")
AVX2 = frozenset({"avx2", "fma"})
ZEN_3 = Processor("AuthenticAMD", 25, AVX2)
needs_bf16 = pytest.mark.skipif("avx512_bf16" not in processor().flags, reason="needs AVX-512 BF16")
is_zen_with_bf16 = processor().vendor == "AuthenticAMD"


@pytest.fixture(autouse=True)
def seeded_with_threads_restored():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def gelu(x, form):
    return x if form is None else F.gelu(x, approximate="none" if form == "erf" else form)


def linear(x, weight, bias, form=None):
    return layers._Linear.apply(x, weight, bias, form, x.dtype)


def attend(projections, heads):
    return layers._Attention.apply(heads, *projections)


def laid_out(rows, columns, layout):
    """Amid NaN, which any read beyond an edge would bring into the result."""
    if layout == "columns":
        return laid_out(columns, rows, "rows").T
    step = 2 if layout == "scattered" else 1
    room = torch.full((rows + 2, step * columns + 3), torch.nan)
    return room[1:-1, 1 : 1 + step * columns : step].copy_(torch.randn(rows, columns))


def assert_product(ours, a, b, tolerance=2e-6):
    """Each result's error is measured against the lengths of its own two lines."""
    a, b = a.double(), b.double()
    assert ((ours - a @ b.T).abs() <= tolerance * a.norm(dim=1).outer(b.norm(dim=1))).all()


def assert_near(ours, exact, tolerance=1e-5):
    torch.testing.assert_close(ours.double(), exact, rtol=0, atol=tolerance * exact.abs().max())


@pytest.mark.parametrize(
    "layouts", list(itertools.product(("rows", "columns", "scattered"), repeat=2))
)
def test_products_of_any_shape_and_layout(layouts):
    draw = random.Random(str(layouts))
    # Around the sizes of a tile, a set, a block, a span and a sweep.
    shapes = [(1, 1, 1), (10, 32, 16), (700, 33, 17), (11, 3100, 40), (9, 1540, 769), (31, 7, 1600)]
    shapes += [(1610, 1650, 20), (1650, 1610, 20)]
    shapes += [[draw.randint(1, 200) for _ in range(3)] for _ in range(20)]
    for rows, columns, length in shapes:
        a, b = laid_out(rows, length, layouts[0]), laid_out(columns, length, layouts[1])
        room, totals = torch.full((rows + 2, columns), 7.0), torch.ones(rows)
        assert_product(library.matmul(a, b, out=room[1:-1], totals=totals), a, b)
        assert room[[0, -1]].eq(7).all()
        torch.testing.assert_close(totals, 1 + a.sum(1), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "shaped",
    [
        lambda x: x * 10 ** torch.empty(len(x), 1).uniform_(-15, 15),
        lambda x: x * (torch.rand(len(x), 1) < 0.5),
        lambda x: x * (torch.rand_like(x) < 0.01),
        lambda x: x * (1 + 1000 * (torch.rand(x.shape[1]) < 0.01)),
        lambda x: x + 10,
    ],
    ids=["unlike lines", "lines of zeros", "sparse", "outlying channels", "far from zero"],
)
def test_a_line_is_not_spoilt_by_those_that_it_is_added_to(shaped):
    a, b = torch.randn(100, 768), torch.randn(96, 768)
    for pair in ((shaped(a), b), (a, shaped(b)), (shaped(a), shaped(b))):
        assert_product(library.matmul(*pair), *pair, tolerance=1e-5)


def test_lines_of_one_sign_keep_their_precision():
    a, b = gelu(torch.randn(100, 3072), "erf"), torch.randn(96, 3072)
    exact = a.double() @ b.double().T
    for ours in (library.matmul(a, b), library.matmul(b, a).T):
        assert (ours - exact).norm() < 1.2e-6 * exact.norm()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_what_is_not_finite_shows_in_the_result(bad):
    x, weight = torch.randn(2, 9, 48), torch.randn(40, 48)
    x[1, 3, 20] = bad
    assert not linear(x, weight, weight[:, 0].clone())[1, 3].isfinite().any()
    assert not linear(weight, x[1], torch.zeros(9))[:, 3].isfinite().any()
    for form in ("erf", "tanh"):
        assert not linear(x, weight, torch.zeros(40), form)[1, 3].isfinite().any()
    assert not attend([x], 1)[1].isfinite().all()


def test_the_number_of_threads_changes_no_bit():
    a, b, x = torch.randn(500, 900), torch.randn(300, 900), torch.randn(5, 80, 96)
    results = []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        results.append((library.matmul(a, b), library.matmul(b, a), attend([x], 2)))
    assert all(torch.equal(*pair) for other in results[1:] for pair in zip(results[0], other))


@pytest.mark.parametrize("form", ["erf", "tanh"])
def test_gelu_and_its_derivative(form):
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e6, -100, -0.0, 1e-20, 1e6])])
    exact = x.double().requires_grad_()
    gelu(exact, form).sum().backward()
    ours = library.matmul(x[:, None], torch.ones(1, 1), gelus=(form, None))[:, 0]
    torch.testing.assert_close(ours.double(), gelu(exact, form), rtol=2e-6, atol=1e-6)
    library.gelu_backward(slopes := torch.ones_like(x), x, form)
    assert_near(slopes, exact.grad, 1e-6)


@pytest.mark.parametrize("form", [None, "erf", "tanh"])
def test_a_layers_gradients_accumulate_over_passes(form):
    ours = [torch.randn(shape, requires_grad=True) for shape in ((3, 7, 45), (37, 45), (37,))]
    exact = [x.detach().double().requires_grad_() for x in ours]
    for _ in range(3):
        out = linear(*ours, form)
        expected = F.linear(gelu(exact[0], form), *exact[1:])
        assert_near(out, expected.detach())
        out.backward(gradient := torch.randn_like(out))
        expected.backward(gradient.double())
    for own, other in zip(ours, exact):
        assert_near(own.grad, other.grad)


@pytest.mark.parametrize(
    ("queries", "keys", "size", "spread"),
    [(1, 1, 16, 1), (1, 197, 64, 1), (50, 50, 64, 1), (147, 197, 32, 1), (73, 11, 80, 4)],
)
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=needs_bf16)])
def test_attention_and_its_gradients(queries, keys, size, spread, dtype):
    width, tolerance = 3 * size, 1e-5 if dtype == torch.float32 else 1e-2
    shapes = [(keys, 3 * width)] if queries == keys else [(queries, width), (keys, 2 * width)]
    ours = [(spread * torch.randn(2, *shape)).to(dtype).requires_grad_() for shape in shapes]
    exact = [x.detach().double().requires_grad_() for x in ours]
    parts = [part for x in exact for part in x.split(width, -1)]
    q, k, v = (x.unflatten(-1, (3, size)).transpose(1, 2) for x in parts)
    expected = ((q @ k.mT / size**0.5).softmax(-1) @ v).transpose(1, 2).flatten(2)

    library._scratch(10**6).fill_(torch.nan)  # Nothing may rest on what the last call left.
    out = attend(ours, 3)
    assert out.grad_fn.name() == "_AttentionBackward"
    assert_near(out, expected.detach(), tolerance)
    library._scratch(10**6).fill_(torch.nan)
    out.backward(gradient := torch.randn_like(out))
    expected.backward(gradient.double())
    for own, other in zip(ours, exact):
        assert_near(own.grad, other.grad, tolerance)


@pytest.mark.parametrize("bias", [True, False])
def test_a_swapped_layer_returns_its_gradients(bias):
    layer, x = torch.nn.Linear(45, 37, bias), torch.randn(7, 45)
    exact = torch.autograd.grad(layer(x).square().sum(), list(layer.parameters()))
    install(layer)
    out = layer(x)
    assert out.grad_fn.name() == "_LinearBackward"
    for parameter in layer.parameters():
        parameter.grad = torch.ones_like(parameter)
    for own, other in zip(torch.autograd.grad(out.square().sum(), list(layer.parameters())), exact):
        assert_near(own, other.double())
    assert all(parameter.grad.eq(1).all() for parameter in layer.parameters())


@needs_bf16
@pytest.mark.parametrize("layouts", list(itertools.product(("rows", "columns"), repeat=2)))
def test_bfloat16_products_are_those_of_the_rounded_operands(layouts):
    draw = random.Random(str(layouts))
    shapes = [(1, 1, 1), (32, 32, 32), (33, 31, 65), (300, 1100, 770), (9, 40, 7000)]
    for rows, columns, length in shapes + [draw.choices(range(1, 200), k=3) for _ in range(20)]:
        a, b = laid_out(rows, length, layouts[0]), laid_out(columns, length, layouts[1])
        room, totals = torch.full((rows + 2, columns), 7.0), torch.ones(rows)
        library._scratch(10**6).fill_(torch.nan)
        ours = library.matmul_bf16(a, b.bfloat16(), None, room[1:-1], totals=totals)
        assert_product(ours, a.bfloat16(), b.bfloat16())
        assert room[[0, -1]].eq(7).all()
        torch.testing.assert_close(totals, 1 + a.bfloat16().float().sum(1), rtol=0, atol=1e-3)


@needs_bf16
@pytest.mark.parametrize("form", [None, "erf", "tanh"])
def test_a_bfloat16_layer_and_its_gradients(form):
    ours = [torch.randn(3, 7, 45).bfloat16(), torch.randn(37, 45), torch.randn(37)]
    exact = [x.requires_grad_().detach().double().requires_grad_() for x in ours]
    out, expected = linear(*ours, form), F.linear(gelu(exact[0], form), *exact[1:])
    assert_near(out, expected.detach(), 1e-2)
    out.backward(gradient := torch.randn_like(out))
    expected.backward(gradient.double())
    for own, other in zip(ours, exact):
        assert_near(own.grad, other.grad, 1e-2)


def test_tensors_that_do_not_fit_never_reach_the_c_code():
    a = torch.randn(4, 6)
    with pytest.raises(TypeError, match="float64"):
        library.matmul(a, a.double())
    for b, more in ((a.T, {}), (a, {"out": a}), (a, {"totals": a[:, 0]}), (a[:0], {})):
        with pytest.raises(ValueError, match="cannot multiply"):
            library.matmul(a, b, **more)
    with pytest.raises(ValueError, match="attention cannot take"):
        library.attention([x := torch.randn(1, 4, 2, 8), x, x], x)


@pytest.fixture(scope="module")
def by_torch(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("torch")
    assert commands(*(twenty(x, data, folder / x, "--kernels", "torch") for x in TASKS)) == 0
    return folder


@pytest.mark.parametrize("task", TASKS)
def test_a_run_agrees_with_torchs_and_resumes_to_the_bit(task, data, by_torch, tmp_path):
    flags = (*ZEN, "--batch_size", 8, "--grad_checkpointing")
    whole, resumed = (twenty(task, data, tmp_path / name, *flags) for name in ("whole", "resumed"))
    assert commands(whole, [*resumed, "--max_steps", "7"], resumed) == 0
    assert_close(tmp_path / "whole", by_torch / task)
    assert_identical(tmp_path / "resumed", tmp_path / "whole")


@needs_bf16
@pytest.mark.parametrize("task", TASKS)
def test_a_bfloat16_run_follows_float32_and_resumes_to_the_bit(task, data, by_torch, tmp_path):
    flags = (*ZEN, "--precision", "bf16")
    whole, resumed = (twenty(task, data, tmp_path / name, *flags) for name in ("whole", "resumed"))
    assert commands(whole, [*resumed, "--max_steps", "7"], resumed) == 0
    ours, exact = (summary(x)["loss"] for x in (tmp_path / "whole", by_torch / task))
    assert ours == pytest.approx(exact, rel=0.01)
    assert_identical(tmp_path / "resumed", tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [("--rts",), pytest.param(("--pipeline_ranks", 2), marks=needs_pipelining)]
)
def test_two_ranks_agree_with_torchs_run(flags, data, by_torch, tmp_path):
    argvs = [twenty(x, data, tmp_path / x, *ZEN, "--batch_size", 4, *flags) for x in TASKS]
    assert "Zen kernels" in Job(2, commands, *argvs).succeed().text
    for task in TASKS:
        assert_close(tmp_path / task, by_torch / task)


def test_frozen_blocks_drop_path_and_a_skipped_update_agree(data, tmp_path, monkeypatch):
    faults.nan_loss(monkeypatch.setattr, {7})
    flags = ("--freeze_blocks", 1, "--drop_path", 0.3, "--cls_token", "--batch_size", 8)
    for name in ("torch", "zen"):
        assert ipumae(*twenty("finetune", data, tmp_path / name, *flags, "--kernels", name)) == 0
    assert summary(tmp_path / "zen")["skipped"] == 1
    assert_close(tmp_path / "zen", tmp_path / "torch")


def takes_zen(flags=""):
    argv = f"--config mae_base_pretrain --generated_data --device cpu --precision fp32 {flags}"
    plan = make_plan(read_request("pretrain", argv.split()), "cpu", 1)
    return "Zen kernels" in make_backend(plan, Ranks()).describe()


@pytest.mark.parametrize(
    ("cpu", "threads", "flags", "expected"),
    [
        (ZEN_3, 8, "", True),
        (ZEN_3, 9, "", False),
        (ZEN_3, 2, "--kernels torch", False),
        (ZEN_3, 2, "--precision bf16", False),
        (ZEN_3, 2, "--config tiny_pretrain", False),
        (ZEN_3, 2, "--input_size 32 --batch_size 2", False),
        (Processor("AuthenticAMD", 25, AVX2 | {"avx512f"}), 2, "", False),
        (Processor("GenuineIntel", 6, AVX2), 2, "", False),
        pytest.param(processor(), 2, "--precision bf16", is_zen_with_bf16, marks=needs_bf16),
        (Processor("GenuineIntel", 6, AVX2 | {"avx512_bf16"}), 2, "--precision bf16", False),
        (Processor("GenuineIntel", 6, AVX2), 2, "--kernels zen", True),
    ],
)
def test_auto_takes_them_only_where_they_win(cpu, threads, flags, expected, monkeypatch):
    monkeypatch.setattr(library, "processor", lambda: cpu)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert takes_zen(flags) == expected


@pytest.mark.parametrize(
    ("gcc", "words"), [(None, "they need gcc"), ("echo no omp.h >&2; exit 1", "no omp.h")]
)
def test_with_no_working_compiler_auto_goes_on_and_zen_is_refused(
    gcc, words, data, tmp_path, monkeypatch, capsys
):
    if gcc:
        (tmp_path / "gcc").write_text(f"#!/bin/sh\n{gcc}\n")
        (tmp_path / "gcc").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(library, "processor", lambda: ZEN_3)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(library, "_library", functools.lru_cache(library._library.__wrapped__))
    monkeypatch.setattr("ipumae.core.backends.native.zen.obstacle", library.obstacle.__wrapped__)
    with monkeypatch.context() as patch:
        said = []
        patch.setattr("ipumae.core.backends.native.runtime.log.info", said.append)
        assert not takes_zen()
    assert words in said[0]
    assert words in refusal(capsys, *tiny("pretrain", data, tmp_path / "run", *ZEN))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--compile",), "--compile makes kernels"),
        (("--device", "ipu", "--dry_run"), "PopTorch always compiles"),
    ],
)
def test_zen_is_refused_where_it_cannot_apply(flags, words, data, tmp_path, capsys):
    message = refusal(capsys, *tiny("finetune", data, tmp_path, *ZEN, *flags))
    assert f"--kernels zen is refused: {words}" in message
