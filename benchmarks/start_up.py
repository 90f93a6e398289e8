"""What the first call costs in a new process, with and without cached kernels, and how long `--help` takes."""

import os
import subprocess
import sys
import tempfile
import time

FIRST_CALL = """
import time, torch, fastrpn
from fastrpn.benchmark.rpn import Setup, rpn_inputs, rpn_step, standard_rpn
setup = Setup(torch.device("cpu"), 256, 256)
step, seconds = rpn_step(setup, fastrpn.accelerate(standard_rpn(256)), rpn_inputs(setup, 2, 10)), []
for _ in range(2):
    start = time.perf_counter()
    step()
    seconds.append(time.perf_counter() - start)
print(f"{seconds[0] - seconds[1]:.2f} s more than the second")
"""

with tempfile.TemporaryDirectory() as cache:
    for state in ("ever", "with cached kernels"):
        print(f"first training step {state}: ", end="", flush=True)
        subprocess.run([sys.executable, "-c", FIRST_CALL], env=os.environ | {"NUMBA_CACHE_DIR": cache}, check=True)
start = time.perf_counter()
subprocess.run([sys.executable, "-m", "fastrpn", "--help"], stdout=subprocess.DEVNULL, check=True)
print(f"--help: {time.perf_counter() - start:.2f} s")
