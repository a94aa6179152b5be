import gguf
import pytest
import torch

from hwplugin_ops.linear import linear, pack, pack_gguf, product, reference, rows

CASES = [
    ("BF16", torch.bfloat16),
    ("F16", torch.float16),
    ("F32", torch.float32),
    ("Q4_0", torch.bfloat16),
    ("Q4_0", torch.float32),
    ("Q8_0", torch.float32),
]


def matrix(kind, dtype, out_features, in_features):
    """A packed weight, and its values according to torch or the gguf package."""
    weight = torch.randn(out_features, in_features, generator=torch.manual_seed(0))
    weight /= in_features**0.5
    if not kind.startswith("Q"):
        return pack(weight.to(dtype)), weight.to(dtype)
    blocks = gguf.quantize(weight.numpy(), gguf.GGMLQuantizationType[kind])
    values = torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind]))
    assert torch.equal(reference.dequantize(torch.from_numpy(blocks), kind), values)
    return pack_gguf(torch.from_numpy(blocks), kind), values


def assert_close(actual, expected, kind):
    # Quantised products round inputs to 16 bits of their block's largest.
    tolerance = 2e-4 if kind.startswith("Q") else 1e-5
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=torch.finfo(actual.dtype).eps)


@pytest.mark.parametrize("kind, dtype", CASES)
def test_products_and_rows_match_the_reference(kind, dtype):
    odd_depths = (32, 96) if kind.startswith("Q") else (3, 77)
    for out_features, in_features in [(1, odd_depths[0]), (2100, odd_depths[1]), (48, 4096)]:
        packed, weight = matrix(kind, dtype, out_features, in_features)
        for tokens in (0, 1, 2, 3, 5, 7, 16, 131):
            x = torch.randn(tokens, in_features + 5).to(dtype)[:, 2:-3]
            bias = torch.randn(out_features).to(dtype) if tokens % 2 else None
            assert_close(linear(x, packed, bias), reference.linear(x, weight, bias), kind)
        ids = torch.randint(out_features, (3, 9))
        assert torch.equal(rows(packed, ids, dtype), weight[ids].to(dtype))
        assert rows(packed, torch.tensor([-1, out_features]), dtype).isnan().all()


@pytest.mark.parametrize("kind", ["F32", "Q4_0", "Q8_0"])
def test_each_token_keeps_its_own_zeros_size_and_nan(kind):
    packed, weight = matrix(kind, torch.float32, 40, 64)
    x = torch.randn(5, 64)
    x[3, 7], x[4, 40] = torch.nan, torch.inf
    sizes = torch.tensor([0, 1e-20, 1e20, 1, 1])[:, None]
    result = linear(x * sizes, packed)
    assert (result[0] == 0).all() and not result[3:].isfinite().any()
    assert_close(result[1:3] / sizes[1:3], reference.linear(x[1:3], weight), kind)


def test_any_layout_of_the_input():
    packed, weight = matrix("F32", torch.float32, 20, 8)
    cube = torch.randn(8, 8, 8)
    for x in (cube, cube[0, 0], cube[0, :, 0], cube.transpose(0, 2), cube[:, :3], cube[:1, ::2]):
        assert_close(linear(x, packed), reference.linear(x, weight), "F32")


def test_the_path_for_matrix_units(monkeypatch):
    monkeypatch.setattr(product, "ONEDNN_TOKENS", 1)
    monkeypatch.setattr(product, "_ONEDNN_BYTES", 4096)
    packed, weight = matrix("BF16", torch.bfloat16, 100, 63)
    x, bias = torch.randn(2, 9, 63).bfloat16(), torch.randn(100).bfloat16()
    assert_close(linear(x, packed, bias), reference.linear(x, weight, bias), "BF16")


def test_quantised_weights_take_no_more_than_in_the_file():
    assert matrix("Q4_0", torch.float32, 64, 64)[0].nbytes == 64 * 2 * 18


def test_bad_input_is_refused():
    packed = pack(torch.ones(4, 8))
    with pytest.raises(ValueError, match="needs 8 input features"):
        linear(torch.ones(2, 9), packed)
    with pytest.raises(ValueError, match="needs a bias of 4"):
        linear(torch.ones(2, 8), packed, torch.ones(3))
    with pytest.raises(ValueError, match="float64"):
        linear(torch.ones(2, 8).double(), packed)
    with pytest.raises(ValueError, match=r"F32 weights need torch\.float32 input"):
        linear(torch.ones(2, 8).half(), packed)
    with pytest.raises(ValueError, match="whole 18-byte blocks"):
        pack_gguf(torch.zeros(4, 20, dtype=torch.uint8), "Q4_0")
    with pytest.raises(ValueError, match="cannot pack Q5_K"):
        pack_gguf(torch.zeros(4, 18, dtype=torch.uint8), "Q5_K")
