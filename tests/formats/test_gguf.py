import json
import struct

import gguf
import ml_dtypes
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind

import float_array as fa
from tests.checkpoints.samples import (
    bytes_read,
    loads_as,
    peak_of_converting,
    random_bits,
    survives_replacement,
)
from tests.support import run_python, same_bits

QUANTIZED = [kind for kind in gguf.quants._type_traits if kind != Kind.BF16]


def written(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write(path, tensors, add=lambda writer: None, **options):
    """`tensors` maps a name to values, or to blocks and their kind."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    add(writer)
    for name, tensor in tensors.items():
        values, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, values, raw_dtype=kind)
    written(writer)
    return path


def blocks(kind, *shape):
    """Use small byte values, so that no scale is NaN, whose bits depend on evaluation order."""
    return random_bits(
        "uint8", (*shape[:-1], shape[-1] * gguf.GGML_QUANT_SIZES[kind][1])
    ) % 59, kind


@pytest.mark.parametrize("kind", QUANTIZED, ids=lambda kind: kind.name)
def test_every_quantized_type_loads_as_the_package_dequantizes_it(kind, tmp_path):
    path = write(tmp_path / "a", {"w": blocks(kind, 2, 5, 3), "v": blocks(kind, 2)})
    tensors = gguf.GGUFReader(path).tensors
    loads_as(path, {t.name: gguf.dequantize(t.data, t.tensor_type) for t in tensors})


@pytest.mark.parametrize("order", gguf.GGUFEndian)
def test_plain_types_keep_their_dtype_and_their_shape(order, tmp_path):
    weights = {code: random_bits(code, (2, 3, 5)) for code in "efdbhiq"}
    bfloat = random_bits(ml_dtypes.bfloat16, (3, 2))
    tensors = weights | {"bf": (bfloat.view(np.int16), Kind.BF16)}
    path = write(tmp_path / "a", tensors, lambda w: w.add_custom_alignment(256), endianess=order)
    loads_as(path, weights | {"bf": bfloat})


def test_keys_become_metadata_but_a_vocabulary_does_not(tmp_path):
    def add(writer):
        writer.add_token_list([f"word {i}" for i in range(20_000)])
        writer.add_token_scores([0.5] * 20_000)
        writer.add_block_count(12)
        writer.add_bool("yes", True)
        writer.add_array("lists", [["é"], ["b", "c"]])

    weights = fa.load(write(tmp_path / "a", {"w": np.ones(2, np.float32)}, add))
    assert json.loads(weights.metadata.pop("lists")) == [["é"], ["b", "c"]]
    expected = {"general.architecture": "llama", "llama.block_count": "12", "yes": "true"}
    assert weights.metadata == expected
    same_bits(weights["w"], np.ones(2, np.float32))


def test_a_slice_reads_only_its_blocks_of_the_version_that_was_loaded(tmp_path):
    path = write(tmp_path / "a", {"w": (stored := blocks(Kind.Q8_0, 512, 64))})
    array, expected = fa.load(path)["w"], gguf.dequantize(*stored)
    before = bytes_read()
    same_bits(array[100:102, 31:70], expected[100:102, 31:70])
    assert bytes_read() - before < 8192
    survives_replacement(path, {"w": expected})


def test_a_type_that_cannot_be_dequantized_is_skipped_with_a_warning(tmp_path):
    path = write(tmp_path / "a", {"k": blocks(Kind.Q8_K, 1), "w": np.ones(2, np.float32)})
    with pytest.warns(UserWarning, match=r'"k" \(type 15'):
        assert list(fa.load(path)) == ["w"]
    write(path, {"q": blocks(Kind.Q8_0, 1)}, endianess=gguf.GGUFEndian.BIG)
    with pytest.warns(UserWarning, match=r'"q" \(quantized in big-endian'):
        assert not fa.load(path)


@pytest.mark.slow
def test_only_quantized_tensors_need_the_package_and_the_error_names_the_extra(tmp_path):
    code = """
        import pytest
        sys.modules["gguf"] = None
        assert fa.load(sys.argv[1])["w"].item() == 1
        with pytest.raises(ImportError, match='"gguf" extra'):
            fa.load(sys.argv[2])
    """
    plain = write(tmp_path / "a", {"w": np.ones(1, np.float32)})
    run_python(code, plain, write(tmp_path / "b", {"w": blocks(Kind.Q4_0, 1)}))


@pytest.mark.slow
def test_a_huge_tensor_is_dequantized_in_bounded_memory(tmp_path):
    row, kind = blocks(Kind.Q4_K, 1, 16)
    path = write(tmp_path / "a", {"w": (row.repeat(10_000, axis=0), kind)})  # 156 MiB as float32
    out = tmp_path / "b.safetensors"
    assert peak_of_converting(path, out) < 60
    same_bits(fa.load(out)["w"][-1:], gguf.dequantize(row, kind))
    out.unlink()


def header(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def named(codes, *fields):
    return struct.pack("<Qc" + codes, 1, b"x", *fields)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (header(version=1), "version 1 of GGUF"),
        (header(tensors=1 << 60), "truncated"),
        (header(keys=1) + struct.pack("<Q", 1 << 60), "truncated"),
        (header(keys=1) + named("IIQ", 9, 8, 1 << 60), "truncated"),
        (header(keys=1) + named("I", 13), "unknown type 13"),
        (header(keys=1) + named("I", 9) + struct.pack("<IQ", 9, 1) * 5000, "levels of nesting"),
        (header(1) + named("I", 1 << 31) + bytes(1000), "up to 64"),
        (header(1) + named("IQIQ", 1, 100, 0, 0), 'truncated: "x"'),
        (header(1) + named("IQIQ", 1, 33, 8, 0), "whole blocks of 32"),
        (header(2) + named("IQIQ", 1, 0, 0, 0) * 2, "two tensors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_refused_with_the_cause(content, cause, tmp_path):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(fa.FormatError, match=cause):
        fa.load(tmp_path / "a")


def test_any_part_of_a_split_model_loads_all_of_it_or_names_the_missing_one(tmp_path):
    weights = {name: np.full(8, i, np.float32) for i, name in enumerate("abc")}
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama", split_max_tensors=1)
    for name, values in weights.items():
        writer.add_tensor(name, values)
    written(writer)
    first, second, third = sorted(tmp_path.iterdir())
    for part in (first, third):
        loads_as(part, weights)
        assert fa.load(part).metadata["general.architecture"] == "llama"
    second.rename(tmp_path / "lone.gguf")
    with pytest.raises(fa.FormatError, match=f"{second.name} is missing"):
        fa.load(first)
    with pytest.raises(fa.FormatError, match="does not lead to the others"):
        fa.load(tmp_path / "lone.gguf")
    second.write_bytes(third.read_bytes())
    with pytest.raises(fa.FormatError, match="is not part 2"):
        fa.load(first)


def test_each_part_of_a_split_model_is_held_to_the_limit_for_its_own_size(tmp_path, monkeypatch):
    monkeypatch.setattr("float_array.formats.validation.max_tensor_bytes", lambda size: size)
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "x", split_max_tensors=1, small_first_shard=True)
    writer.add_tensor("w", np.ones(9000, np.float32))
    written(writer)
    assert list(fa.load(tmp_path / "m-00001-of-00002.gguf")) == ["w"]


def test_a_second_file_joined_to_the_first_is_named(tmp_path):
    path = write(tmp_path / "a", {"w": blocks(Kind.Q8_0, 3, 64)})
    assert not fa.load(path).description.skipped
    path.write_bytes(path.read_bytes() * 2)
    with pytest.warns(UserWarning, match="another checkpoint"):
        fa.load(path)
