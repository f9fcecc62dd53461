import json
import os
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

import float_array as fa
from tests.models.libraries import skip_without_torch
from tests.models.test_cast import packed_file
from tests.support import model_folder, run_python, same_bits, same_weights


def config(folder):
    return json.loads(Path(folder, "config.json").read_text())


def test_convert_selects_renames_casts_and_shards(run):
    rename = ["--rename", r"^h\.(\d+)", r"layer\1", "--rename", "w$", "weight"]
    line = "convert a out --dtype float16 --max-shard-size 9 --select h.0.* --select *1*"
    assert run(line, *rename) == (0, "wrote out: 2 tensors, 5 values, 10 B\n", "")
    expected = {"layer0.weight": np.float16([[1, 2], [3, 4]]), "layer1.weight": np.float16([-1])}
    same_weights(fa.load("out"), expected)
    assert len(list(Path("out").glob("*.safetensors"))) == 2


def test_side_files_are_copied_only_from_a_folder_to_a_folder(run):
    run("convert a out")
    for name in ("config.json", "vocab.txt"):
        assert Path("out", name).read_text() == Path("a", name).read_text()
        assert not Path("out", name).is_symlink()
    run("convert a alone/x.safetensors")
    run("convert a/model.safetensors bare")
    assert os.listdir("alone") == ["x.safetensors"]
    assert sorted(os.listdir("bare")) == ["config.json", "model.safetensors"]


def test_the_config_names_the_new_dtype_if_a_model_can_be_built_in_it(run):
    def settings(dtype):
        parts = {"text_config": {"dtype": dtype}, "vision_config": {"torch_dtype": None}}
        return {"torch_dtype": dtype, **parts}

    Path("a/config.json").write_text(json.dumps(settings("float32")))
    run("convert a half --dtype half")
    run("merge a a -o merged --dtype bfloat16")
    run("convert a eight --dtype float8_e4m3fn")
    assert config("half") == settings("float16") and config("merged") == settings("bfloat16")
    assert config("eight") == config("a") == settings("float32")
    Path("a/config.json").write_text("{")
    assert run("convert a out --dtype float16").is_error("config.json", "not valid JSON")


def test_packed_tensors_are_converted_bit_for_bit(run, tmp_path):
    packed_file(tmp_path / "p.safetensors")
    assert run("convert p.safetensors out --dtype bfloat16").status == 0
    assert run("diff p.safetensors out").status == 0


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", -1.5),
        ("--coefficients 1 -1", 1),
        ("--coefficients -1,1", -1),
        ("--coefficients -5e-1 0", 0.5),
    ],
)
def test_merge_takes_the_mean_or_the_coefficients(run, options, expected):
    assert run(f"merge a b.safetensors -o out {options}").status == 0
    same_bits(fa.load("out")["h.1.w"], np.float32([expected]))
    assert config("out") == config("a")


def test_nothing_is_overwritten_without_force(run):
    run("convert a shards --max-shard-size 1")
    os.mkdir("notes")
    Path("notes/vocab.txt").write_text("mine")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    targets = ("a", "b.safetensors", "shards", "shards/model.safetensors", "notes")
    for target in targets:
        assert run(f"convert a {target}").is_error("exists", "--force")
        assert run(f"merge a a -o {target}").is_error("exists", "--force")
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before
    for target in ("a", "b.safetensors", "shards", "notes"):
        assert run(f"convert a {target} --force --dtype float16").status == 0
        assert fa.load(target)["h.0.w"].dtype == np.float16
    assert config("a") == {"torch_dtype": "float16"}


@pytest.mark.parametrize(
    ("line", "parts"),
    [
        ("convert absent new/out", ["No such file", "absent"]),
        ("convert a/vocab.txt new/out", ["vocab.txt"]),
        ("convert a new/out.gguf", ["cannot be written"]),
        ("convert a new/out --dtype int8", ["--dtype", "int8"]),
        ("convert a new/out --max-shard-size big", ["'big' is not a size"]),
        ("convert a new/out --max-shard-size=", ["not a size"]),
        ("convert a new/out --select h.* --select typo", ['"typo" matches none']),
        ("convert a new/out --rename typo x", ['"typo" matches none']),
        ("convert a new/out --rename ( x", ["--rename", "unterminated"]),
        (r"convert a new/out --rename h \7", ["--rename", "group"]),
        (r"convert a new/out --rename \d x", ["would both be renamed"]),
        ("convert b.safetensors new/out --dtype float8_e8m0fnu", ['"h.1.w" holds -2']),
        ("merge a a -o new/out --coefficients 1", ["one for each"]),
        ("merge a a -o new/out --coefficients 1 x", ["'x' is not a number"]),
        ("merge a a -o new/out --coefficients 1e38 1e38", ['"h.0.w"', "overflows float32"]),
        ("merge a a", ["--output", "merge --help"]),
    ],
)
def test_a_failure_is_one_line_and_leaves_nothing(run, line, parts):
    assert run(line).is_error(*parts)
    assert sorted(os.listdir()) == ["a", "b.safetensors"]


def test_a_long_list_of_mismatches_is_truncated_to_one_line(run):
    fa.save({f"other{i}": np.ones(1) for i in range(500)}, "c")
    outcome = run("merge a c -o out")
    assert outcome.is_error('lacks "h.0.w"', 'also has "other0"') and len(outcome.err) < 1100


@pytest.mark.slow
def test_one_huge_tensor_is_converted_merged_and_compared_in_little_memory(tmp_path):
    fa.save({"x": fa.chunked(np.broadcast_to(np.float32(1.1), (40 << 20,)))}, tmp_path / "a")
    code = """
        import os
        from float_array.cli.main import main
        os.chdir(sys.argv[1])
        assert main("convert a b --dtype float16".split()) == 0
        assert main("merge b a -o c".split()) == 0
        assert main("diff a c".split()) == 1
        assert main("inspect a --stats".split()) == 0
        fa.digest(fa.load("a"))
        assert "torch" not in sys.modules
        print(peak_mib())
    """
    assert float(run_python(code, tmp_path).stdout.split()[-1]) < 100


@pytest.mark.slow
def test_transformers_loads_a_converted_model_in_the_new_dtype_with_torchs_own_bits(run):
    skip_without_torch()
    import torch
    from transformers import AutoModel, AutoTokenizer

    source = str(model_folder("sentence-transformers/all-MiniLM-L6-v2"))
    run("convert", source, "typed")
    Path("typed/config.json").write_text(json.dumps(config(source) | {"torch_dtype": "float32"}))
    assert run("convert typed out --dtype bfloat16 --max-shard-size 20MB").status == 0
    ours = AutoModel.from_pretrained("out", dtype="auto").state_dict()
    for name, tensor in AutoModel.from_pretrained(source).state_dict().items():
        assert ours[name].dtype == torch.bfloat16
        assert torch.equal(ours[name].view(torch.int16), tensor.bfloat16().view(torch.int16))
    assert AutoTokenizer.from_pretrained("out").tokenize("a word") == ["a", "word"]


def test_entries_of_the_config_are_set_and_removed(run):
    settings = ["a=[1]", 'b="c=d"', "torch_dtype=null"]
    assert run("convert a out", *[f"--set-config={x}" for x in settings])[::2] == (0, "")
    assert config("out") == {"a": [1], "b": "c=d"}
    for setting in ("a=text", "a", "=1"):
        assert run("convert a bad --set-config", setting).is_error("KEY=JSON")
    assert run("convert a bad --exclude nothing").is_error("--exclude", "matches none")
    assert not os.path.exists("bad")


def test_select_and_exclude_take_the_ranges_that_inspect_prints(run):
    names = [f"h.{i}.experts.{k}.w[0]" for i in (1, 2, 3, 11) for k in (0, 1)]
    fa.save(dict.fromkeys(names, np.ones(1)), "c")
    row = run("inspect c --fold").out.splitlines()[1].split()[0]
    for glob, expected in [
        (row, names),
        ("h.{1,3}.*", names[:2] + names[4:6]),
        ("*.{1..1}.w*", names[1::2]),
        ("*{4..999999999}.*", names[6:]),
    ]:
        assert list(run("inspect c --json --select", glob).json()["tensors"]) == expected
        assert run("convert c out --force --exclude", glob).status == 0
        assert list(fa.load("out")) == [name for name in names if name not in expected]


def test_a_trainers_state_files_are_not_copied(run):
    for name in ("trainer_state.json", "all_results.json", "zero_to_fp32.py", "logs/train.txt"):
        Path("a", name).parent.mkdir(exist_ok=True)
        Path("a", name).write_text("{}")
    assert "trainer_state.json" in run("convert a out").err
    assert sorted(os.listdir("out")) == ["config.json", "model.safetensors", "vocab.txt"]


def test_the_config_beside_a_single_file_is_changed_only_with_force(run):
    assert run("convert a a/x.safetensors --set-config k=1").is_error("config.json", "--force")


@pytest.mark.slow
def test_a_source_on_a_stock_web_server_brings_its_side_files(run):
    handler = partial(SimpleHTTPRequestHandler, directory=os.getcwd())
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            for out, path in [("one", "a/"), ("two", "a")]:
                assert (
                    run(f"convert http://127.0.0.1:{server.server_port}/{path} {out}").status == 0
                )
                assert sorted(os.listdir(out)) == sorted(os.listdir("a"))
        finally:
            server.shutdown()
