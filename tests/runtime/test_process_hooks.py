import subprocess
import sys

import pytest

import float_array as fa
from tests.platforms import posix_only
from tests.support import ROOT, run_python


def test_one_module_hooks_the_fork_and_the_exit():
    paths = [x for x in (ROOT / "src").rglob("*.py") if "system" not in x.parts]  # a lower layer
    texts = {path.name: path.read_text("utf-8") for path in paths}
    hooks = ("after_in_child", "atexit.register")
    hooking = [name for name, text in texts.items() if any(x in text for x in hooks)]
    assert hooking == ["process_hooks.py"]


def test_ctrl_c_ends_the_wait_at_exit():
    code = """
        import signal, threading
        from float_array._runtime.pool import wait_for_unfinished
        from tests.signals import signal_main_thread
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def endless(code=wait_for_unfinished.__code__):
            while not any(f.f_code is code for f in sys._current_frames().values()):
                threading.Event().wait(0.05)
            signal_main_thread()
            threading.Event().wait(60)
            print("still here")
        fa.submit(endless)
    """
    done = run_python(code, check=False, cwd=ROOT)
    assert "KeyboardInterrupt" in done.stderr and not done.stdout


@pytest.mark.slow
def test_work_that_the_last_exit_handler_starts_is_finished(tmp_path):
    code = """if True:
        import atexit, sys, time
        def last():
            import float_array as fa
            late = fa.submit(lambda: time.sleep(0.1) or 1.0, returns=fa.Spec(()))
            fa.save_async({"w": late}, sys.argv[1])
        atexit.register(last)
    """
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
    assert fa.load(tmp_path)["w"].item() == 1


@pytest.mark.slow
def test_all_works_on_a_python_that_starts_no_more_threads(tmp_path):
    code = """
        def refuse(*_):
            raise RuntimeError("can't create new thread at interpreter shutdown")
        fa._runtime.pool.start_new_thread = refuse
        ones = fa.from_chunks(lambda _: np.ones(1, np.float32), (4,), max_chunk_size=1)
        fa.save({"w": ones}, sys.argv[1])
        fa.save_async({"w": fa.submit(np.sum, ones, returns=fa.Spec(()))}, sys.argv[1])
    """
    run_python(code, tmp_path)
    assert fa.load(tmp_path)["w"].item() == 4


@pytest.mark.slow
@pytest.mark.parametrize("module", ["float_array.checkpoints.save_plan", "tqdm.std"])
@posix_only("fork")
def test_a_fork_waits_for_an_import_that_the_child_would_need(module, tmp_path):
    code = """
        import os, signal, threading, time
        importing = threading.Event()
        def hold(event, args):
            if event == "import" and args[0] == sys.argv[2] and not importing.is_set():
                importing.set()
                time.sleep(0.2)
        sys.addaudithook(hold)
        save = lambda: fa.save({"w": np.ones(1)}, sys.argv[1], progress=True)
        threading.Thread(target=save).start()
        assert importing.wait(60)
        if not os.fork():
            signal.alarm(20)
            fa.save, __import__("tqdm").tqdm
            os._exit(0)
        assert os.wait()[1] == 0
    """
    run_python(code, tmp_path, module)
