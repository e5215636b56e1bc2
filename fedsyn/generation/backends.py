"""Checking a generator's config, and opening it on the back end that the config names."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from fedsyn.config.schema import GeneratorConfig
from fedsyn.generation.backend import Backend
from fedsyn.generation.cache import CachingBackend
from fedsyn.generation.causal_model import check_causal_model, context_for, load_causal_model
from fedsyn.generation.generator import Generator
from fedsyn.generation.in_process import InProcessBackend
from fedsyn.generation.prompts import Prompts
from fedsyn.generation.reward import RewardTrainer
from fedsyn.generation.served.adapters import Adapters, published
from fedsyn.generation.served.endpoint import Endpoint, api_key
from fedsyn.generation.served.launch import Hosting, find_executable, own_server
from fedsyn.generation.served.openai import OpenAIBackend
from fedsyn.generation.served.vllm import VllmBackend
from fedsyn.generation.served.watchdog import watchdog
from fedsyn.models.adapter import merged_copy
from fedsyn.models.hub import version_of
from fedsyn.runtime.devices import Compute
from fedsyn.runtime.placement import Placement
from fedsyn.utils.errors import InputError, RunError, Unavailable
from fedsyn.utils.seeds import derive_seed

MIN_CONTEXT = 256  # The probes of the server need this many tokens.
CACHE_KEY_SETTINGS = {
    *("backend", "url", "served_name", "serve_arguments", "request_fields"),
    *("max_new_tokens", "temperature", "top_k", "top_p", "no_repeat_ngram_size"),
    "min_new_tokens",
}


@dataclass(frozen=True)
class GeneratorSpec:
    settings: GeneratorConfig
    prompts: Prompts
    trainable: bool
    adapter: Path | None = None  # a saved one, which is merged into the model
    token_bias: Tensor | None = None  # [labels, vocabulary], which is added to the logits

    def missing_requirements(self) -> list[str]:
        """List what a served generator lacks on this machine. Raise if the config is wrong."""
        settings = self.settings
        if settings.backend == "transformers":
            self._check_model()
            return []
        if settings.backend == "openai" and self.trainable:
            raise InputError(
                'This strategy trains the generator, which generator.backend = "openai" cannot. '
                'Use "vllm" or "transformers", or a strategy with a frozen one, such as zero-shot.'
            )
        missing = []
        for check in (self._check_model, self._check_server):
            try:
                check()
            except Unavailable as error:
                missing.append(str(error))
        return missing

    @contextmanager
    def open(
        self,
        placement: Placement,
        seed: int,
        run: str,
        folder: Path,
        waiting: Callable[[], None] = lambda: None,
    ) -> Iterator[tuple[Generator, Callable[[], None]]]:
        """Yield the generator, and a quick check that raises if its server has stopped."""
        settings, prompts = self.settings, self.prompts
        if settings.backend == "transformers":
            local = InProcessBackend(settings, placement.generator, self.adapter, self.token_bias)
            trainer = self._trainer(local.model, seed, local.quantized) if self.trainable else None
            yield Generator(local, prompts, settings, trainer), lambda: None
        elif settings.backend == "openai":
            remote = OpenAIBackend(self._endpoint(), prompts.parts)
            yield Generator(remote, prompts, settings), lambda: None
        elif self.adapter:
            with merged_copy(settings.model, self.adapter) as merged:
                whole = GeneratorSpec(settings.model_copy(update={"model": merged}), prompts, False)
                with whole.open(placement, seed, run, folder, waiting) as opened:
                    yield opened
        else:
            with self._vllm_server(placement, run, folder, waiting) as adapters:
                backend = VllmBackend(adapters.endpoint, self._context(), bool(prompts.parts))
                trainer = None
                if self.trainable:
                    model = load_causal_model(settings.model, placement.server)
                    trainer = self._trainer(model, seed)
                    backend.enable_adapters(adapters, model)
                    backend.load_adapter(trainer.save)  # Fail now if the server rejects adapters.
                yield Generator(backend, prompts, settings, trainer), adapters.endpoint.watch

    def caching(self, backend: Backend, folder: Path, compute: Compute) -> CachingBackend:
        settings = self.settings.model_dump(mode="json", include=CACHE_KEY_SETTINGS)
        precision = backend.precision or compute.precision
        where = compute.device.type, precision, version_of(self.settings.model)
        return CachingBackend(backend, folder, [settings, self.prompts.parts, *where])

    def clear_adapters(self, run: str, folder: Path) -> list[Path]:
        """Remove the run's adapters, and return those that a server may still have registered."""
        if self.settings.backend != "vllm" or not self.trainable:
            return []
        if self.settings.url:
            Adapters(self._endpoint(), run, folder).clear()
        else:  # The server that this run started has ended by now.
            for adapter in published(self.settings, run, folder):
                shutil.rmtree(adapter)
        return published(self.settings, run, folder)

    @contextmanager
    def _vllm_server(
        self, placement: Placement, run: str, folder: Path, waiting: Callable[[], None]
    ) -> Iterator[Adapters]:
        with ExitStack() as stack:
            stack.callback(self.clear_adapters, run, folder)
            if self.settings.url:
                endpoint = self._endpoint()
            else:
                hosting = Hosting(
                    dtype=placement.server.precision,
                    context=max(self._context(), MIN_CONTEXT),
                    gpus=placement.vllm_gpus,
                    memory_fraction=placement.vllm_memory,
                    log=folder / "vllm.log",
                )
                server = own_server(self.settings, hosting, self.trainable, waiting)
                endpoint = stack.enter_context(server)
            stack.enter_context(watchdog(endpoint))
            yield Adapters(endpoint, run, folder)

    def _trainer(self, model: Any, seed: int, quantized: Iterable[Any] = ()) -> RewardTrainer:
        return RewardTrainer(model, self.settings, derive_seed(seed, "adapter"), quantized)

    def _endpoint(self) -> Endpoint:
        return Endpoint(str(self.settings.url), api_key(self.settings), self.settings)

    def _context(self) -> int:
        return context_for(self.settings, self.prompts)

    def _check_model(self) -> None:
        backend = self.settings.backend
        if backend == "transformers" or (backend == "vllm" and self.trainable):
            check_causal_model(self.settings, self._context)
        elif backend == "vllm":
            self._context()

    def _check_server(self) -> None:
        if self.settings.url is None:
            find_executable(self.settings, self.trainable)
            return
        endpoint = self._endpoint()
        try:
            if self.settings.backend == "vllm":
                VllmBackend(endpoint, self._context(), bool(self.prompts.parts))
            else:
                OpenAIBackend(endpoint, self.prompts.parts)
        except RunError as error:
            raise Unavailable(str(error)) from None
