"""Prints a command that serves with the CPU build of vLLM, for use as generator.executable.

Run it as `python -m tests.served.vllm_cpu`. The first time, it builds vLLM, which takes minutes.
"""

import shlex

from tests.served import vllm_build


def write_command(file, preamble=""):
    exports = "".join(f"export {k}={v}\n" for k, v in vllm_build.SERVE_ENVIRONMENT.items())
    vllm, arguments = shlex.quote(str(vllm_build.executable())), vllm_build.SERVE_ARGUMENTS
    file.write_text(f'#!/bin/sh\n{exports}{preamble}\nexec {vllm} "$@" {shlex.join(arguments)}\n')
    file.chmod(0o755)
    return file


if __name__ == "__main__":
    print(write_command(vllm_build.executable().with_name("vllm-cpu")))
