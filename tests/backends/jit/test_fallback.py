"""Fits use the fallback and stay accurate, whatever the reason that JIT is unavailable."""

import os
import subprocess
import sys

import numpy as np
import pytest

from eigenaxis.backends import jit

FIT_SCRIPT = """
import sys, numpy as np, scipy.sparse as sp
{fault}
import eigenaxis as ea
from eigenaxis.backends import jit
random = np.random.default_rng(0)
for shape, count in [((300, 210), None), ((4000, 100), 5), ((100, 4000), 5)]:
    data = random.normal(size=shape) * (random.random(shape) < 0.2)
    exact = np.linalg.svd(data - data.mean(axis=0), compute_uv=False) ** 2 / (shape[0] - 1)
    for matrix in (data, sp.csr_array(data)):
        model = ea.fit(matrix, count)
        assert np.allclose(model.variances, exact[:count], rtol=1e-9, atol=0)
        assert np.allclose(model.transform(matrix).var(axis=0, ddof=1), model.variances)
assert not jit.is_enabled()
"""
INJECTED_FAULTS = {
    "disabled": "import os; os.environ['EIGENAXIS_NATIVE'] = '0'",
    "not installed": "sys.modules['llvmlite'] = None",
    "wrong results": """
from eigenaxis.backends.jit.tile import Instruction
Instruction.multiply_add = lambda self, left, right, total: left * right
""",
    "compile error after self-test": """
from eigenaxis.backends import jit
from eigenaxis.backends.jit import loader
jit.is_enabled()
trace_kernel = loader.trace_kernel
loader.trace_kernel = lambda body: trace_kernel(body) + " invalid IR"
""",
}


@pytest.mark.parametrize("cause", INJECTED_FAULTS)
def test_fits_meet_contract_without_jit(cause):
    subprocess.run(
        [sys.executable, "-c", FIT_SCRIPT.format(fault=INJECTED_FAULTS[cause])], check=True
    )


FORBID_EXECUTABLE_MEMORY = """
import ctypes
PR_SET_MDWE, PR_MDWE_REFUSE_EXEC_GAIN = 65, 1
if ctypes.CDLL(None).prctl(PR_SET_MDWE, *map(ctypes.c_ulong, [PR_MDWE_REFUSE_EXEC_GAIN, 0, 0, 0])):
    sys.exit(77)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")
@pytest.mark.parametrize(
    "setup",
    ["", "from eigenaxis.backends import jit; jit.is_enabled()"],
    ids=["before_self_test", "after_self_test"],
)
def test_fits_meet_contract_without_executable_memory(setup):
    script = FIT_SCRIPT.format(fault=setup + FORBID_EXECUTABLE_MEMORY)
    returncode = subprocess.run([sys.executable, "-c", script], check=False).returncode
    if returncode == 77:
        pytest.skip("PR_SET_MDWE needs Linux 6.3")
    assert returncode == 0


def test_jit_is_enabled_when_llvmlite_works():
    pytest.importorskip("llvmlite")
    assert jit.is_enabled() == (os.environ.get("EIGENAXIS_NATIVE") != "0")
    with jit.disable():
        assert not jit.is_enabled()


@pytest.mark.skipif(not jit.is_enabled(), reason="JIT is disabled")
def test_bounds_check_prevents_out_of_bounds_store(monkeypatch):
    from eigenaxis.backends.jit import loader
    from eigenaxis.backends.jit.language import Lanes
    from eigenaxis.backends.jit.worker_pool import run_parallel

    @loader.kernel
    def fill(out, start, stop):
        out[Lanes(start, 4, stop)] = 1.0

    monkeypatch.setattr(loader, "_check_bounds", True)
    out = np.zeros(6)
    fill(out, 4, 6)
    for start, stop in [(4, 7), (-1, 3)]:
        with pytest.raises(IndexError):
            run_parallel([fill.bind(out, 4, 6), fill.bind(out, start, stop)])
    assert out.tolist() == [0, 0, 0, 0, 1, 1]
