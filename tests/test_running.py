"""Threads, processes, the environment, and the edges of memory."""

import os
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fuselane as fl
import numpy as np
import pytest
import torch
from support import assert_same, fenced

EXAMPLES = Path(__file__).parents[1] / "examples"


def python(*arguments, **environment):
    command = [sys.executable, *map(textwrap.dedent, map(str, arguments))]
    return subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True, timeout=600)


def output(*arguments, **environment):
    finished = python(*arguments, **environment)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def test_importing_loads_no_array_library():
    assert output("-c", "import sys, fuselane; print({'numpy', 'torch', 'cupy'} & set(sys.modules))") == "set()\n"


def test_the_environment_picks_the_cpu_back_end():
    assert "portable  in use" in output("-m", "fuselane", FUSELANE_CPU="portable")
    assert "`sse` is not a CPU back end" in python("-m", "fuselane", FUSELANE_CPU="sse").stderr


def test_info_says_why_a_back_end_is_missing():
    gpu = fl.info().backends[-1]
    assert gpu.name.startswith("cuda") and gpu.available == torch.cuda.is_available()
    assert ("sm_" if gpu.available else "driver") in gpu.detail or "CUDA could not start" in gpu.detail


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_the_bits_do_not_depend_on_the_thread_count(library):
    script = f"""
        import {library} as xp, fuselane as fl
        x = xp.linspace(-9, 9, 1_000_000).reshape(1000, 1000)
        fused = fl.fuse(lambda x: xp.tanh(x) + x.T, strict=True)
        results = []
        for threads in (1, 2, 3, 7):
            fl.set_num_threads(threads)
            results.append(fused(x))
        assert fl.info().threads == 7 and all((result == results[0]).all() for result in results)
        print(float(abs(results[0] - xp.tanh(x) - x.T).max()) < 1e-5)
    """
    assert output("-c", script) == "True\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_threaded_kernel_after_fork(library):
    script = f"""
        import os, signal, {library} as xp, fuselane as fl
        fl.set_num_threads(2)
        x, fused = xp.ones(4_000_000), fl.fuse(lambda x: x * 3)
        fused(x)
        if os.fork() == 0:
            signal.alarm(30)
            os._exit(int(fused(x)[-1]))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert output("-c", script) == "3\n"


def test_eight_threads_make_the_first_call_at_once(backend):
    fused, barrier = fl.fuse(lambda x: (x * x - 1).abs().clamp(max=1e9), strict=True), threading.Barrier(8)

    def call(k):
        x = backend.put(torch.full((300_000,), float(k)))
        barrier.wait()
        return fused(x).cpu().unique().tolist()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(call, range(8))) == [[abs(k * k - 1)] for k in range(8)]


def test_other_threads_run_during_a_long_kernel():
    x, fused = np.zeros(1 << 24), fl.fuse(lambda x: np.cos(x, out=x), strict=True)
    fused(x)
    with ThreadPoolExecutor(1) as pool:
        for _ in range(50):
            x[:] = 0
            call = pool.submit(fused, x)
            # Only a thread that runs meanwhile can see one part done and another not.
            if any(x[0] > x[len(x) // 3] for _ in iter(call.done, True)):
                return
    pytest.fail("the kernel kept the interpreter lock")


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_many_functions_and_many_calls_leave_memory_flat():
    script = """
        import numpy as np, fuselane as fl
        x, steps = np.ones(8), ["+ x", "* x", "- 1", "/ 3"]
        def pages_after(numbers):
            for n in numbers:
                chain = "".join(steps[n >> 2 * k & 3] + ")" for k in range(8))
                fused = fl.fuse(eval("lambda x: " + "(" * 8 + "x" + chain))
                for _ in range(30):
                    fused(x)
            return int(open("/proc/self/statm").read().split()[1])
        # Each stretch fills and empties every cache.
        early, late = (max(pages_after(range(n, n + 512)) for n in range(s, s + 8192, 512)) for s in (0, 8192))
        print(fl.stats().compiles > 16_000, late < 1.2 * early)
    """
    assert output("-c", script) == "True True\n"


def test_subnormals_survive_another_librarys_flush_to_zero(backend):
    x, expected = torch.full((100_000,), 2.0**-140), torch.full((100_000,), 2.0**-141)
    torch.set_flush_denormal(True)
    try:
        small, large, still_flushes = (
            backend.run(lambda x: x * 0.5, x[:3]),
            backend.run(lambda x: x * 0.5, x),
            x[:1] * 0.5,
        )
    finally:
        torch.set_flush_denormal(False)
    assert_same(small, expected[:3])
    assert_same(large, expected)
    assert still_flushes.item() == 0


@pytest.mark.skipif(sys.platform != "linux", reason="it needs mprotect")
@pytest.mark.parametrize("dtype", [np.bool_, np.float16, np.float32, np.int64])
@pytest.mark.parametrize("at_end", [False, True])
def test_nothing_outside_a_buffer_is_touched(backend, dtype, at_end):
    fused = fl.fuse(np.maximum, strict=True)
    for rows, columns in ((1, 1), (1, 33), (7, 3), (5, 19), (37, 41), (68, 72)):
        a, b, out = (fenced(rows * columns, dtype, at_end).reshape(rows, columns) for _ in range(3))
        b[...] = np.arange(b.size).reshape(b.shape) % 7
        for other in (b, b[::-1, ::-1], b.reshape(columns, rows).T, b[-1], b[:, -1:]):
            assert (fused(a, other, out=out) == other).all()
        for every_second in (b.ravel()[::2], b.ravel()[(b.size - 1) % 2 :: 2], b[:, (columns - 1) % 2 :: 2]):
            assert (fused(every_second, every_second) == every_second).all()


@pytest.mark.skipif(sys.platform != "linux", reason="it needs mprotect")
def test_a_gather_of_strided_rows_stays_within_its_table(backend):
    table = fenced(3 * 35 * 5, np.float32, True).reshape(35, 5, 3)[:, -1].T
    table[...] = np.arange(35)
    assert (fl.fuse(lambda table, rows: table[rows], strict=True)(table, np.array([2, 0])) == np.arange(35)).all()


def test_past_two_to_the_thirty_one_elements(backend):
    if backend.name not in ("avx512", "avx2", "cuda"):
        pytest.skip("the interpreter would take minutes")
    x = torch.zeros(2**31 + 70, dtype=torch.bool, device=backend.device)
    fl.fuse(lambda x: x.logical_not_(), strict=True)(x)
    assert x[:64].all() and x[2**31 - 64 :].all()
    rows = x[: 3 * (len(x) // 3)].view(-1, 3)
    fl.fuse(lambda x, y: x.logical_xor_(y), strict=True)(rows, torch.tensor([True, False, True], device=backend.device))
    assert rows[-30:].tolist() == [[False, True, False]] * 30


def test_strides_past_two_to_the_thirty_one(backend):
    # The memory between the rows is never touched, so the host does not have to supply it.
    x = torch.empty(2**31 + 40, dtype=torch.bool, device=backend.device).as_strided((3, 17), (2**30, 2))
    x.copy_(torch.arange(51).view(3, 17) % 5 == 0)
    assert fl.fuse(torch.logical_not, strict=True)(x).flatten().tolist() == [k % 5 != 0 for k in range(51)]


def test_the_quick_start():
    assert "kernels: 1" in output(EXAMPLES / "quickstart.py")


def test_generation_gives_the_untouched_models_tokens():
    # Where there is a GPU, there may be no way to download.
    options = ["--random-weights"] if torch.cuda.is_available() else []
    assert "tokens equal those of the untouched model" in output(EXAMPLES / "generate.py", *options)
