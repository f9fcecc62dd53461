import pickle
import traceback

import numpy as np
import pytest

import float_array as fa
from float_array.cli.main import main
from float_array.workers.lazy_pickle import LazyPickle
from tests.checkpoints.samples import version
from tests.support import same_weights

pytestmark = pytest.mark.slow

WEIGHTS = {"w": np.arange(1 << 17, dtype=np.float32)}


@pytest.fixture
def site(server, bucket):
    fa.save(WEIGHTS, f"{bucket}/a b.safetensors")
    return f"{server.endpoint}/{bucket[5:]}"


@pytest.mark.parametrize("quirk", ["weak tag", "no tag", "no ranges"])
def test_a_file_is_read_whatever_the_server_lacks(server, site, quirk):
    server.set(faults=[("GET", quirk, 99)])
    weights = fa.load(f"{site}/a%20b.safetensors")
    server.set(faults=[("GET", quirk, 99)])
    same_weights(weights, WEIGHTS)
    assert len(server.set(faults=[("GET", quirk, 99)])) == (quirk != "no ranges")
    assert not weights.is_stale()
    same_weights(pickle.loads(pickle.dumps(LazyPickle(weights))).open(), WEIGHTS)


def test_an_index_leads_to_its_shards_and_a_redirect_is_followed(server, bucket, site):
    fa.save(version(1), f"{bucket}/m", max_shard_size=128)
    for url in (f"{site}/m/model.safetensors.index.json", f"{site}/m"):
        same_weights(fa.load(url), version(1))
    server.set(faults=[("moved", f"/{bucket[5:]}/a%20b.safetensors", 99)])
    same_weights(fa.load(f"{site}/moved"), WEIGHTS)


def test_a_password_and_a_signature_are_sent_but_never_shown(
    server, site, bucket, capsys, tmp_path
):
    def signed(name):
        return f"{site}/{name}?signature=hush".replace("//", "//me:hush@")

    server.set()
    weights = fa.load(url := signed("a b.safetensors"))
    assert all("signature=hush" in request["line"] for request in server.requests())
    with pytest.raises(FileNotFoundError, match=r"absent\.bin") as caught:
        fa.load(signed("absent.bin"))
    fa.save(version(1), other := str(tmp_path / "other"))
    assert main(["diff", url, other]) == main(["diff", url, other, "--json"]) == 1
    assert main(["merge", url, other, "-o", str(tmp_path / "c")]) == 2
    assert main(["convert", url, str(tmp_path / "d")]) == main(["inspect", url]) == 0
    assert main(["digest", url]) == 0
    fa.save(WEIGHTS | {"pooler.w": np.ones(2)}, f"{bucket}/b.npz")
    plain = ["--method", "task_arithmetic", "-o", str(tmp_path / "e")]
    assert main(["merge", url, "--base", signed("b.npz"), *plain]) == 0
    assert main(["convert", other, str(tmp_path / "f"), "--lora", url]) == 2
    shown = [repr(weights), *traceback.format_exception(caught.value), *capsys.readouterr()]
    assert "hush" not in "".join(shown)


def test_a_save_is_refused_before_any_request(server, site):
    server.set()
    with pytest.raises(fa.FormatError, match="can only be read"):
        fa.save(WEIGHTS, f"{site}/b.safetensors")
    assert not server.requests()
