"""XLA's own log reaches the user, less its one false error."""

import json
import os
import subprocess
import sys

import pytest

from tests.runtime.test_gpu_programs import LLAMA_8B

FALSE_ERROR = "exceeds the base limit"


def run(code, **environment):
    inherited = {name: value for name, value in os.environ.items() if "TF_CPP" not in name}
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=inherited | environment, capture_output=True, text=True)


@pytest.mark.parametrize("environment", [{}, {"TF_CPP_MIN_LOG_LEVEL": "1"}])
def test_the_level_of_xlas_log_is_left_alone(environment):
    code = "import os, jaxllm.runtime.compile.xla; print(os.environ['TF_CPP_MIN_LOG_LEVEL'])"
    assert run(code, **environment).stdout == "1\n"


def test_other_lines_come_out_even_if_the_process_aborts():
    code = """
import ctypes, os
from jaxllm.runtime.compile.native_log import hiding
libc = ctypes.CDLL(None)
def log(line): libc.fputs(line, ctypes.c_void_p.in_dll(libc, "stderr"))
with hiding("false"):
    with hiding("false"):
        log(b"a false error\\n")
    log(b"false again\\n")
log(b"false, but later\\n")
with hiding("false"):
    log(b"a fatal error\\n")
    os.abort()
"""
    assert run(code).stderr.splitlines() == ["false, but later", "a fatal error"]


@pytest.mark.slow
def test_a_program_that_fills_the_gpu_compiles_without_the_false_error(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    code = f"""
import sys
from jaxllm.runtime.compile.xla import compile_program, xla_options
from tests.gpu_targets import programs_for
programs = programs_for({str(tmp_path)!r}, 90, num_gpu_blocks_override=550_000)
compile_program(programs.trace("forward_1").lower(), xla_options(on_gpu=True))
print("Unfiltered", file=sys.stderr, flush=True)
programs.trace("forward_2").lower().compile(xla_options(on_gpu=True))
"""
    filtered, unfiltered = run(code).stderr.split("Unfiltered")
    assert FALSE_ERROR not in filtered and FALSE_ERROR in unfiltered
