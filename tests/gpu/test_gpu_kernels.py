"""Each kernel of the forward pass against torch in float64, on sizes that fill no tile."""

import pytest
import torch
from torch.nn import functional

from gpt2_engine.backends.plain import ACTIVATIONS
from gpt2_kernels.gpu import linear as products
from gpt2_kernels.gpu.attention import Decoder, Paging, attend
from gpt2_kernels.gpu.linear import Layer, linear
from gpt2_kernels.gpu.rows import embed, standardise

# Results are of order one: a few roundings of the type, and a little more for fp32's long sums.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3}
both_types = pytest.mark.parametrize("dtype", TOLERANCE, ids=["fp32", "half"])


def assert_close(actual, expected, dtype):
    torch.testing.assert_close(actual.double(), expected, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])


def normalised(x):
    return functional.layer_norm(x.double(), x.shape[1:], eps=1e-3)


def ints(device, values):
    return torch.tensor(values, dtype=torch.int32, device=device)


@both_types
@pytest.mark.parametrize("rows", [1, 3, 17, 37, 131])
def test_linear_with_each_finish(device, launch, randn, monkeypatch, dtype, rows):
    # Small matrices would never reach the large tiles.
    monkeypatch.setattr(products, "TILINGS", [t._replace(least_programs=0) for t in products.TILINGS])
    depth, width = 150, 23
    weight, bias = randn(3 * width, depth, dtype=dtype) / depth**0.5, randn(3 * width)
    x, narrow = 7 * randn(rows, depth) + 3, randn(rows, depth, dtype=dtype)
    after_norm, plain = (v @ weight.double().T + bias for v in (normalised(x), narrow.double()))

    for name, activation in ACTIVATIONS.items():
        out = randn(rows, 3 * width, dtype=dtype)
        linear(launch, x, Layer(weight, bias, 1e-3), out, name, scratch=torch.empty_like(narrow))
        assert_close(out, activation(after_norm), dtype)

    out = randn(rows + 1, 3 * width + 5)
    expected, levels = out.double(), randn(rows)
    linear(launch, narrow, Layer(weight, bias), out[:rows, :-5], "residual")
    expected[:rows, :-5] += plain
    assert_close(out, expected, dtype)
    linear(launch, narrow, Layer(weight, bias), out[:rows, :-5], "level", levels)
    expected[:rows, :-5] = plain + levels[:, None]
    assert_close(out, expected, dtype)

    queries, cache = randn(rows, width, dtype=dtype), randn(rows + 9, 2, width, dtype=dtype)
    places = torch.arange(rows, device=device).flip(0) + 2
    places[1::3] = -1
    expected = cache.double()
    expected[places[places >= 0]] = after_norm[places >= 0, width:].unflatten(1, (2, width))
    linear(launch, x, Layer(weight, bias, 1e-3), queries, "qkv", places, cache)
    assert_close(queries, after_norm[:, :width], dtype)
    assert_close(cache, expected, dtype)


@pytest.mark.parametrize("rows", [2, 9])
def test_layer_norm_survives_a_mean_far_above_the_spread(device, launch, randn, rows):
    x, out = randn(rows, 200) + 3000, randn(rows, 200)
    linear(launch, x, Layer(torch.eye(200, device=device), torch.zeros(200, device=device), 1e-3), out)
    assert (out - normalised(x)).abs().max() < 1e-3  # fp32 resolves 2.4e-4 at 3000


def test_standardise_and_level(launch, randn):
    x, level, out, levels = 5 * randn(3, 70), randn(70) / 8, randn(3, 70, dtype=torch.float16), randn(3)
    standardise(launch, x, out, 1e-3, level, levels)
    assert_close(out, normalised(x), torch.float16)
    assert_close(levels, normalised(x) @ level.double(), torch.float32)


def test_embed(device, launch, randn):
    tables, x = (randn(11, 70), randn(9, 70)), randn(3, 70)
    expected = torch.stack([tables[0][10], x[1], tables[0][0]]) + tables[1][[2, 8, 0]]
    rows = ints(device, [[10, 2, 65, 1], [-1, 8, 3, 0], [0, 0, -1, 0]])
    places = torch.zeros(3, dtype=torch.int64, device=device)
    embed(launch, rows, ints(device, [4, 7, 5]), tables, x, places)
    assert torch.equal(x, expected)
    assert places.tolist() == [5 * 64 + 1, 4 * 64 + 3, -1]


class Ragged:
    """Sequences of (cached, new) tokens in scattered blocks. Every place that is not theirs holds NaN."""

    def __init__(self, randn, device, dtype, heads, size, sequences):
        count = sum(-(-(cached + new) // 64) for cached, new in sequences)
        blocks = torch.randperm(count, generator=torch.Generator().manual_seed(1)).to(device)
        self.cache = torch.full((64 * count, 2, heads, size), torch.nan, dtype=dtype, device=device)
        self.q = randn(sum(new for _, new in sequences) + 1, heads, size, dtype=dtype)
        rows, tiles, expected, table = [], [], [], 0
        for cached, new in sequences:
            slots = torch.arange(cached + new, device=device)
            own = randn(cached + new, 2, heads, size, dtype=dtype)
            self.cache[blocks[table + slots // 64] * 64 + slots % 64] = own
            q = self.q[len(rows) : len(rows) + new]
            q, k, v = (part.double().transpose(0, 1) for part in (q, own[:, 0], own[:, 1]))
            visible = slots <= slots[cached:, None]
            expected.append(functional.scaled_dot_product_attention(q, k, v, visible, scale=0.3))
            tiles += [[len(rows) + at, min(64, new - at)] for at in range(0, new, 64)]
            rows += [[0, 0, slot, table] for slot in range(cached, cached + new)]
            table += -(-(cached + new) // 64)
        self.paging = Paging(
            ints(device, [*rows, [0, 0, -1, 0]]), blocks.int(), ints(device, [*tiles, [0, 0]])
        )
        self.out = torch.zeros_like(self.q)
        self.expected = torch.cat([torch.cat(expected, 1).transpose(0, 1), self.out[:1]])  # and the padding


@both_types
@pytest.mark.parametrize("size", [5, 24])
def test_prefill_attention(device, launch, randn, dtype, size):
    case = Ragged(randn, device, dtype, 2, size, [(0, 1), (61, 70), (0, 64), (64, 1)])
    q, k, v, out = (x.transpose(0, 1)[None] for x in (case.q, *case.cache.unbind(1), case.out))
    attend(launch, q, k, v, out, 0.3, case.paging)
    assert_close(case.out, case.expected, dtype)


@both_types
@pytest.mark.parametrize("full_card", [1, 256], ids=["whole", "split"])
def test_decode_attention(device, launch, randn, monkeypatch, dtype, full_card):
    monkeypatch.setattr("gpt2_kernels.gpu.attention.FULL_CARD", full_card)
    case = Ragged(randn, device, dtype, 2, 24, [(0, 1), (127, 1), (128, 1), (1100, 1)])
    decoder = Decoder(2, 24, device)
    for _ in range(2):  # the second launch needs the tickets that the first has reset
        decoder(launch, case.q.flatten(1), case.cache, case.out.zero_().flatten(1), 0.3, case.paging)
        assert_close(case.out, case.expected, dtype)
