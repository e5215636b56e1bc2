"""Starting and stopping the run's own vLLM server, which listens on loopback."""

import os
import re
import secrets
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from fedsyn.config.schema import GeneratorConfig
from fedsyn.generation.served.endpoint import Endpoint
from fedsyn.models.hub import load_model_config, revision_of
from fedsyn.utils.errors import InputError, RunError, Unavailable
from fedsyn.utils.network import NO_TELEMETRY, free_port
from fedsyn.utils.supervisor import USERS_HOME, supervised

PLUGIN_FOLDER = Path(__file__).parent / "plugin"
PLUGIN = "fedsyn_ngram:NoRepeatNGram"
RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # --max-lora-rank accepts only these.
WITHOUT_LORA = ("falcon", "gpt2", "gptj", "stablelm")  # vLLM serves these only as they are.
OUT_OF_MEMORY = re.compile(
    "out of memory|Error: (No available memory|Free memory on|.*larger than the available KV cache)"
)
TORCHRUN_VARS = ("TORCHELASTIC_", "MASTER_", "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


@dataclass(frozen=True)
class Hosting:
    """The resources of the run's own server."""

    dtype: str
    context: int  # A prompt and its text take at most this many tokens.
    gpus: list[str]  # They are named as in CUDA_VISIBLE_DEVICES.
    memory_fraction: float
    log: Path


def find_executable(settings: GeneratorConfig, trainable: bool) -> str:
    if trainable:
        _check_serves_adapter(settings)
    name = settings.executable or "vllm"
    if found := shutil.which(name):
        return found
    raise Unavailable(
        f"There is no executable {name!r}. Install vLLM in an environment of its own and set "
        "generator.executable to its bin/vllm, or set generator.url to a running server."
    )


@contextmanager
def own_server(
    settings: GeneratorConfig, hosting: Hosting, trainable: bool, waiting: Callable[[], None]
) -> Iterator[Endpoint]:
    """Yield the server's endpoint once it is ready. Its `watch` raises if the server has ended."""
    port, key = free_port(), secrets.token_hex(16)  # The key keeps other local users out.
    command = [find_executable(settings, trainable), *arguments(settings, hosting, trainable, port)]
    endpoint = Endpoint(f"http://127.0.0.1:{port}", key, settings)
    with supervised(command, _environment(command[0], hosting, key), hosting.log) as process:
        endpoint.watch = lambda: _check_alive(process, hosting.log)
        deadline = time.monotonic() + settings.start_timeout
        while not endpoint.is_healthy():
            endpoint.watch()
            if time.monotonic() > deadline:
                raise RunError(
                    f"vLLM was not ready after {settings.start_timeout:g} s. See {hosting.log}; "
                    "if it is still downloading, raise generator.start-timeout."
                )
            waiting()
            time.sleep(0.5)
        yield endpoint


def arguments(settings: GeneratorConfig, hosting: Hosting, trainable: bool, port: int) -> list[str]:
    options: dict[str, object] = {
        "host": "127.0.0.1",
        "port": port,
        "served-model-name": settings.served_name,
        "revision": revision_of(settings.model),
        "dtype": hosting.dtype,
        "max-model-len": hosting.context,
        "load-format": "safetensors",
        "generation-config": "vllm",  # This ignores the model's sampling defaults.
        "logits-processors": PLUGIN if settings.no_repeat_ngram_size else None,
    }
    switches = ["--disable-uvicorn-access-log"]
    if hosting.gpus:
        options["tensor-parallel-size"] = len(hosting.gpus)
        options["gpu-memory-utilization"] = hosting.memory_fraction
    else:  # On a CPU, vLLM crashes when it splits the prompt of a seeded request.
        switches.append("--no-enable-chunked-prefill")
    if trainable:
        switches.append("--enable-lora")
        options["max-lora-rank"] = min(rank for rank in RANKS if rank >= settings.lora_rank)
    given = [f"--{name}={value}" for name, value in options.items() if value is not None]
    return ["serve", settings.model, *given, *switches, *settings.serve_arguments]


def _check_serves_adapter(settings: GeneratorConfig) -> None:
    if settings.lora_rank > RANKS[-1]:
        raise InputError(f"vLLM serves ranks up to {RANKS[-1]}; lower generator.lora-rank.")
    with suppress(Unavailable):  # The check of the model reports this.
        if (kind := load_model_config(settings.model).model_type) in WITHOUT_LORA:
            raise InputError(
                f"This strategy trains the generator, and vLLM has no LoRA for a {kind}. Set "
                'generator.backend = "transformers", or choose another generator.model.'
            )


def _environment(executable: str, hosting: Hosting, key: str) -> dict[str, str]:
    tools = Path(executable).resolve().parent  # vLLM compiles kernels with its own `ninja`.
    return {
        # Under torchrun, vLLM would mistake our ranks' rendezvous for its own.
        **{key: value for key, value in os.environ.items() if not key.startswith(TORCHRUN_VARS)},
        **NO_TELEMETRY,
        **({"CUDA_VISIBLE_DEVICES": ",".join(hosting.gpus)} if hosting.gpus else {}),
        "HOME": os.environ.get(USERS_HOME, str(Path.home())),  # It caches those kernels there.
        "PATH": os.pathsep.join([str(tools), os.environ.get("PATH", os.defpath)]),
        "PYTHONPATH": str(PLUGIN_FOLDER),  # Our packages' versions may conflict with vLLM's.
        "VLLM_API_KEY": key,
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        # Its warm-up would compile this sampler, which needs nvcc. Seeded requests never use it.
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
        "VLLM_HOST_IP": "127.0.0.1",  # Otherwise it looks up its route to a public DNS server.
        "GLOO_SOCKET_IFNAME": "lo",
    }


def _check_alive(process: "subprocess.Popen[bytes]", log: Path) -> None:
    if process.poll() is None:
        return
    ending = log.read_text(errors="replace")[-200_000:]
    if OUT_OF_MEMORY.search(ending):
        raise RunError(
            "vLLM ran out of GPU memory. Lower gpus.generator-memory if others use its GPU, or "
            f"raise it if the model does not fit; or list more gpus.generator. Its log is {log}."
        )
    errors = re.findall(r"(?:^|(?<= ))(?:[\w.]+Error|error): .*", ending, re.MULTILINE)
    cause = f" ({errors[0][:300]})" if errors else ""
    raise RunError(f"The vLLM server has ended{cause}. Its log is {log}.")
