import io
import pickle
import tarfile
import zipfile

import pytest
import torch
import torch.distributed.checkpoint as dcp

import float_array as fa


def archived(opener, add):
    with opener(stream := io.BytesIO()) as archive:
        add(archive)
    return stream.getvalue()


STARTS = {
    "ONNX model": b"\x08\x09\x12\x07pytorch\x1a\x032.1:\x80\x01",
    "flax msgpack": b"\x81\xa6params\x82\xa4bias\xc7\x1d\x01",
    "SavedModel": b"\x08\x01\x12\xc5\x9d\x02\x0a\xf1\x07\x12\xb6",
    "TensorFlow graph": b"\x0a\x36\x0a\x05input\x12\x0bPlaceholder",
    "TensorFlow checkpoint": bytes(600) + 0xDB4775248B80FB57.to_bytes(8, "little"),
    "TensorFlow Lite": b"\x1c\0\0\0TFL3",
    "plain pickle": pickle.dumps({"a": 1}, 0),
    "GGML": b"tjgg\x03\0\0\0",
    "tar": archived(
        lambda file: tarfile.TarFile(fileobj=file, mode="w"),
        lambda archive: archive.addfile(tarfile.TarInfo("model_weights.ckpt")),
    ),
    "Keras": archived(
        lambda file: zipfile.ZipFile(file, "w"),
        lambda archive: archive.writestr("model.weights.h5", ""),
    ),
}


@pytest.mark.parametrize("name", STARTS)
def test_a_format_that_is_not_read_is_named(name, tmp_path):
    (tmp_path / "a").write_bytes(STARTS[name])
    with pytest.raises(fa.FormatError, match=f"/a is .*{name}"):
        fa.load(tmp_path / "a")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_torchscript_module_is_named(tmp_path):
    torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)).save(tmp_path / "a")
    with pytest.raises(fa.FormatError, match="is a TorchScript module"):
        fa.load(tmp_path / "a")


@pytest.mark.filterwarnings("ignore:.*single process")
def test_one_file_of_a_distributed_checkpoint_points_to_its_folder(tmp_path):
    dcp.save({"a": torch.ones(1), "b": torch.ones(2)}, checkpoint_id=tmp_path, no_dist=True)
    with pytest.raises(fa.FormatError, match="Load the folder of that checkpoint"):
        fa.load(tmp_path / "__0_0.distcp")
