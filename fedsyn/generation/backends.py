"""Checking, opening and closing the back end that a config names."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from fedsyn.config.schema import GeneratorConfig
from fedsyn.generation.backend import Backend
from fedsyn.generation.cache import CachingBackend
from fedsyn.generation.causal_model import check_causal_model, context_for, load_causal_model
from fedsyn.generation.in_process import InProcessBackend
from fedsyn.generation.prompts import Prompts
from fedsyn.generation.reward import RewardTrainer
from fedsyn.generation.served.adapters import Adapters, published
from fedsyn.generation.served.endpoint import Endpoint, api_key
from fedsyn.generation.served.launch import Hosting, find_executable, own_server
from fedsyn.generation.served.openai import OpenAIBackend
from fedsyn.generation.served.vllm import VllmBackend
from fedsyn.generation.served.watchdog import Watchdog
from fedsyn.models.hub import version_of
from fedsyn.runtime.devices import Compute
from fedsyn.runtime.placement import Placement
from fedsyn.utils.errors import InputError, RunError, Unavailable
from fedsyn.utils.seeds import derive_seed

MIN_CONTEXT = 256  # room for the probes
DECIDES_TEXTS = {
    *("backend", "url", "served_name", "serve_arguments", "request_fields"),
    *("max_new_tokens", "temperature", "top_k", "top_p", "no_repeat_ngram_size"),
}


@dataclass(frozen=True)
class GeneratorSpec:
    settings: GeneratorConfig
    prompts: Prompts
    trainable: bool

    def missing_requirements(self) -> list[str]:
        """Raise for a wrong config; list what a served generator still lacks on this machine."""
        settings = self.settings
        if settings.backend == "transformers":
            self._check_model()
            return []
        if settings.backend == "openai" and self.trainable:
            raise InputError(
                'This strategy trains the generator, which generator.backend = "openai" cannot. '
                'Use "vllm" or "transformers", or a strategy with a frozen one, such as zero-shot.'
            )
        missing_requirements = []
        for check in (self._check_model, self._check_server):
            try:
                check()
            except Unavailable as obstacle:
                missing_requirements.append(str(obstacle))
        return missing_requirements

    @contextmanager
    def open(
        self,
        placement: Placement,
        seed: int,
        run: str,
        folder: Path,
        waiting: Callable[[], None] = lambda: None,
    ) -> Iterator[tuple[Backend, Callable[[], None]]]:
        """Yield the back end, and a quick call that raises if its server has gone."""
        settings = self.settings
        if settings.backend == "transformers":
            yield (
                InProcessBackend(settings, placement.generator, seed, self.trainable),
                lambda: None,
            )
        elif settings.backend == "openai":
            yield OpenAIBackend(self._endpoint(), self.prompts.parts), lambda: None
        else:
            with self._vllm_server(placement, run, folder, waiting) as adapters:
                backend = VllmBackend(adapters.endpoint, self._context(), bool(self.prompts.parts))
                if self.trainable:
                    backend.train_with(self._trainer(placement.server, seed), adapters)
                yield backend, adapters.endpoint.watch

    def caching(self, backend: Backend, folder: Path, compute: Compute) -> CachingBackend:
        writer = self.settings.model_dump(mode="json", include=DECIDES_TEXTS)
        where = compute.device.type, compute.precision, version_of(self.settings.model)
        return CachingBackend(backend, folder, [writer, self.prompts.parts, *where])

    def clear_adapters(self, run: str, folder: Path) -> list[Path]:
        """Remove the run's adapters, and return those that a server may still have registered."""
        if self.settings.backend != "vllm" or not self.trainable:
            return []
        if self.settings.url:
            Adapters(self._endpoint(), run, folder).clear()
        else:  # our own server has ended by now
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
                    memory_share=placement.vllm_memory,
                    log=folder / "vllm.log",
                )
                server = own_server(self.settings, hosting, self.trainable, waiting)
                endpoint = stack.enter_context(server)
            watchdog, check_alive = Watchdog(endpoint), endpoint.watch
            stack.callback(watchdog.close)

            def watch() -> None:
                check_alive()
                watchdog.check()

            endpoint.watch = watch
            yield Adapters(endpoint, run, folder)

    def _trainer(self, compute: Compute, seed: int) -> RewardTrainer:
        model = load_causal_model(self.settings.model, compute)
        return RewardTrainer(model, self.settings, derive_seed(seed, "adapter"))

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
