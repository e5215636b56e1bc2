"""Builds a real vLLM server that runs on any x86-64 CPU with AVX2, once, for the slow tests.

vLLM's own CPU build clones oneDNN and compiles every kernel. Dense models with heads of size 64
need only a few of its kernels, and those compile in minutes. Run this file to get the executable.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# The last release whose CPU back end runs without triton-cpu, which is not on PyPI.
VERSION = "0.32.0"
SOURCE_SHA256 = "d2c957d5eee3d0985012151315ddc62cbe0cd368fc96a5fc3510438d9dddf2ad"
BUILD_TOOLS = ["uv", "setuptools==78.1.1", "setuptools-scm", "setuptools-rust", "wheel"]
PYTHON_ONLY = {"VLLM_TARGET_DEVICE": "empty", "CARGO": "false", "RUSTC": "false"}
KERNELS = [
    *("cpu_attn", "torch_bindings", "cpu_isa", "utils", "spec_decode_utils"),
    *("sampling_kernels", "activation", "layernorm", "pos_encoding"),
]

# What this build needs in order to serve. The first three keep it small and on one thread.
SERVE_ENVIRONMENT = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "TORCHDYNAMO_DISABLE": "1",
}
# Blocks of 32 tokens, not 128, so that prompts of a usual length are served from the prefix cache.
SERVE_ARGUMENTS = [
    *("--enforce-eager", "--block-size=32", "--max-num-seqs=64", "--max-num-batched-tokens=512"),
    "--enable-prompt-tokens-details",
]


def executable():
    """The `vllm` command, built on first use and whenever the recipe has changed."""
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    home = cache / "fedsyn" / f"vllm-{VERSION}-cpu"
    recipe, stamp = sys.version + Path(__file__).read_text(), home / "recipe"
    if not stamp.is_file() or stamp.read_text() != recipe:
        shutil.rmtree(home, ignore_errors=True)
        with tempfile.TemporaryDirectory() as scratch:
            _build(home, Path(scratch))
        stamp.write_text(recipe)
    return home / "bin" / "vllm"


def _build(home, scratch):
    python = home / "bin" / "python"
    _run(sys.executable, "-m", "venv", home)
    _run(python, "-m", "pip", "install", "-q", "torch==2.13.0", *BUILD_TOOLS)
    source = _fetch(python, scratch)

    # The fallback that stands in for a Triton kernel takes two arguments that no caller passes.
    _rewrite(
        source / "vllm/utils/cpu_triton_utils.py",
        (r"    block_size: int,\n(?=    slot_mapping)", ""),
        (r"    BLOCKS_PER_KV_BLOCK: int = 1,\n", ""),
        (r"    if BLOCKS_PER_KV_BLOCK != 1:\n.*\n", "    block_size = KV_CACHE_BLOCK_SIZE\n"),
    )
    _keep_to_avx2(source / "vllm")
    uv = [python, "-m", "uv", "--quiet", "--no-config", "pip"]
    version = {"VLLM_VERSION_OVERRIDE": f"{VERSION}+cpu"}
    _run(*uv, "install", "--python", python, "--no-build-isolation", source, **version)
    _run(*uv, "uninstall", "--python", python, "triton")
    _compile(python, source / "csrc/cpu", next(home.glob("lib/python*/site-packages")))


def _fetch(python, scratch):
    download = ["download", "-q", "--no-deps", "--no-build-isolation", "--no-binary=vllm"]
    wanted = [f"vllm=={VERSION}", "--dest", scratch]
    _run(python, "-m", "pip", *download, *wanted, VLLM_VERSION_OVERRIDE=VERSION)
    archive = scratch / f"vllm-{VERSION}.tar.gz"
    assert hashlib.sha256(archive.read_bytes()).hexdigest() == SOURCE_SHA256
    with tarfile.open(archive) as files:
        files.extractall(scratch, filter="data")
    return scratch / f"vllm-{VERSION}"


def _keep_to_avx2(package):
    """On a newer processor, vLLM would look for kernels that this build lacks."""
    checks = (
        f"torch.cpu._is_{name}_supported = " for name in ("avx512", "avx512_bf16", "amx_tile")
    )
    _rewrite(
        package / "platforms/cpu.py", (r"(?m)^(?=logger = )", f"{''.join(checks)}lambda: False\n")
    )


def _compile(python, folder, packages):
    dispatch = folder / "generate_cpu_attn_dispatch.py"
    _rewrite(
        dispatch,
        (r"(?m)^HEAD_DIMS_32 = .*", "HEAD_DIMS_32 = [64]"),
        (r"(?m)^HEAD_DIMS_16 = .*", "HEAD_DIMS_16 = []"),
        (r"(?m)^ISA_FOR_FP8 = .*", "ISA_FOR_FP8 = []"),
    )
    _run(python, dispatch)
    # Operators keep their declarations; those that we do not compile lose their implementations.
    _rewrite(
        folder / "torch_bindings.cpp",
        (r"#if defined\(__AVX512F__\) \|\| defined\(__AVX2__\) \|\|", "#if 0 ||"),
        (r'ops\.impl\(\s*"\w*(moe|delta_rule|gdn|mla_|conv1d|selective_state|mamba)[^;]*;', ""),
        (r",\s*&(causal_conv1d|selective_state|mamba)\w+_impl\)", ")"),
    )
    ask = "import sysconfig; print(sysconfig.get_path('include'))"
    headers = packages / "torch/include"
    includes = [folder.parent, headers, headers / "torch/csrc/api/include"]
    includes.append(subprocess.check_output([python, "-c", ask], text=True).strip())
    defines = ["NDEBUG", "VLLM_CPU_EXTENSION", "VLLM_NUMA_DISABLED", "Py_LIMITED_API=3"]
    compiler = ["g++", "-std=c++20", "-O2", "-w", "-fPIC", "-fopenmp", "-mavx2", "-mf16c"]
    compiler += [f"-D{name}" for name in (*defines, "TORCH_EXTENSION_NAME=_C")]
    compiler += [f"-I{path}" for path in includes]

    common = folder / "common.h"  # parsing PyTorch's headers is most of each unit's time
    common.write_text("#include <torch/all.h>\n")
    _run(*compiler, common)

    def compile_unit(name):
        _run(
            *compiler, "-include", common, "-c", folder / f"{name}.cpp", "-o", folder / f"{name}.o"
        )
        return folder / f"{name}.o"

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_unit, KERNELS))
    libraries = [f"-L{packages}/torch/lib", "-ltorch", "-ltorch_cpu", "-lc10"]
    module = packages / "vllm/_C_AVX2.abi3.so"
    _run(*compiler, "-shared", *objects, *libraries, "-o", module)
    # vLLM would only warn of a missing symbol.
    _run(python, "-c", "import sys, torch; torch.ops.load_library(sys.argv[1])", module)


def _rewrite(file, *edits):
    text = file.read_text()
    for pattern, replacement in edits:
        text, count = re.subn(pattern, replacement, text)
        assert count, f"{file} has no {pattern}"
    file.write_text(text)


def _run(*command, **env):
    subprocess.run(list(map(str, command)), env=os.environ | PYTHON_ONLY | env, check=True)


if __name__ == "__main__":
    print(executable())
