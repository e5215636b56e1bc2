"""The memory that a run needs on each device, from its models' shapes, and vLLM's share of it."""

import math
from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING

from fedsyn.models.building import random_features
from fedsyn.models.hub import load_model_config
from fedsyn.models.shapes import FLOAT, Shape, shape_of, shape_of_generator
from fedsyn.runtime.devices import Compute
from fedsyn.runtime.placement import (
    VLLM_MEMORY_ALONE,
    Placement,
    Workers,
    gpu_memory,
    gpu_of,
    usable_cores,
)
from fedsyn.utils.errors import InputError

if TYPE_CHECKING:
    from fedsyn.runs.plan import Plan

PROCESS_BYTES = 900_000_000  # Python with PyTorch, transformers and Flower; or a CUDA context
PROMPT_TOKENS = 64
# Besides its weights and cache, vLLM holds activations, logits and CUDA graphs on each GPU.
VLLM_LEAST_BYTES, VLLM_AMPLE_BYTES = 2e9, 6e9


def client_shape(plan: "Plan", name: str) -> Shape:
    if plan.spec.tunes_generator:
        return shape_of_generator(plan.config.generator.model, plan.config.clients)
    return shape_of(name, plan.task, plan.config.clients)


def server_shape(plan: "Plan") -> Shape:
    server = plan.config.server
    return shape_of(server.model, plan.task, server) if plan.spec.uses_global_model else Shape()


def memory_by_device(plan: "Plan") -> dict[str, int]:
    """Estimate each device's memory under the `ray` engine, where a worker is a process."""
    memory = _beside_vllm(plan)
    for gpu in plan.placement.vllm_gpus if _starts_vllm(plan) else ():
        memory[f"GPU {gpu}"] += round(plan.placement.vllm_memory * gpu_memory(gpu))
    return {place: size for place, size in memory.items() if size}


def with_vllm_share(plan: "Plan") -> Placement:
    share = _vllm_share(plan) if _starts_vllm(plan) else plan.placement.vllm_memory
    return replace(plan.placement, vllm_memory=share)


def _starts_vllm(plan: "Plan") -> bool:
    settings = plan.config.generator
    is_own = settings.backend == "vllm" and not settings.url
    return is_own and plan.generates and not plan.missing_requirements


def _vllm_share(plan: "Plan") -> float:
    """Return the fraction of each of its GPUs that vLLM is to take. Refuse what cannot fit."""
    settings, gpus = plan.config.generator, plan.placement.vllm_gpus
    weights, cache = (size / len(gpus) for size in _generator_bytes(plan))
    total, memory = min(map(gpu_memory, gpus)), _beside_vllm(plan)
    others = max(memory[f"GPU {gpu}"] for gpu in gpus)
    # Quantized weights are smaller than their shape says, and vLLM's arguments can make them so.
    is_quantized = hasattr(load_model_config(settings.model), "quantization_config")
    least = 0 if is_quantized or settings.serve_arguments else weights
    needs = f"vLLM needs at least {(least + VLLM_LEAST_BYTES) / 1e9:.1f} GB for {settings.model!r}"
    if asked := plan.config.gpus.generator_memory:
        if asked * total < least:
            raise InputError(
                f"{needs}, but gpus.generator-memory gives it {asked * total / 1e9:.1f} GB. Raise "
                "that or leave it out, or list more gpus.generator."
            )
        return asked
    room = min(VLLM_MEMORY_ALONE * total, total - others)
    if room < least + VLLM_LEAST_BYTES:
        shared = (
            f", of which the rest of the run takes about {others / 1e9:.1f} GB. Move gpus.server "
            "or gpus.clients, lower clients.at-once, or choose a smaller generator.model. To try "
            "all the same, set gpus.generator-memory."
        )
        alone = ". List more gpus.generator, or choose a smaller generator.model."
        raise InputError(f"{needs} on a GPU of {total / 1e9:.1f} GB{shared if others else alone}")
    wanted = weights + cache + VLLM_AMPLE_BYTES
    return math.floor(round(100 * (min(room, wanted) if others else room) / total, 9)) / 100


def _beside_vllm(plan: "Plan") -> Counter[str]:
    config, place, server = plan.config, plan.placement, server_shape(plan)
    clients, length, noise = config.clients, config.data.max_length, config.dp_noise
    workers = Workers.on(config, usable_cores(), len(place.client_gpus))
    count = workers.count if plan.spec.uses_clients and not plan.deployed else 0
    memory = Counter({"cpu": PROCESS_BYTES * (1 + count)})
    memory[_name(place.server)] += server.training(config.server.batch_size, length)
    if plan.has_head:  # the server and each worker hold the embedder, and a few Gram matrices
        features = random_features(config, load_model_config(config.server.model).hidden_size)
        memory["cpu"] += (1 + count) * FLOAT * (server.parameters + 8 * features**2)

    batch = max(model.batch_size or clients.batch_size for model in clients.models)
    if noise and not plan.spec.is_client_level_dp:
        batch = min(batch, noise.physical_batch_size)
    names = {model.name for model in clients.models if count and plan.spec.trains_clients}
    shapes = [client_shape(plan, name) for name in names]
    step = max((shape.training(batch, length) for shape in shapes), default=0)
    for worker in range(count):
        if workers.per_gpu:
            memory[f"GPU {place.client_gpus[worker // workers.per_gpu]}"] += step + PROCESS_BYTES
        else:
            memory["cpu"] += step
        memory["cpu"] += sum(FLOAT * shape.trained for shape in shapes)

    backend = config.generator.backend
    if plan.generates and not plan.missing_requirements and backend != "openai":
        weights, cache = _generator_bytes(plan)
        if backend == "transformers":
            memory[_name(place.generator)] += weights + cache
        elif plan.spec.generator == "trained":  # Its activations take up to a quarter more.
            memory[_name(place.server)] += weights + weights // 4
    return memory


def _generator_bytes(plan: "Plan") -> tuple[int, int]:
    """Return the sizes of the generator's weights, and of its cache for one batch."""
    settings, width = plan.config.generator, plan.placement.generator.dtype.itemsize
    model = shape_of_generator(settings.model)
    texts = min(settings.batch_size, settings.texts_per_round)
    tokens = texts * (PROMPT_TOKENS + plan.prompts.sentences * settings.max_new_tokens)
    return width * model.parameters, width * model.cache_per_token * tokens


def _name(compute: Compute) -> str:
    return "cpu" if compute.device.type == "cpu" else f"GPU {gpu_of(compute)}"
