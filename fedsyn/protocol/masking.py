"""A client's part in Flower's SecAgg+. Its secrets stay in memory, in `Context.state`."""

import hashlib
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from importlib import import_module
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters
from flwr.common.secure_aggregation.secaggplus_constants import (
    RECORD_KEY_CONFIGS,
    RECORD_KEY_STATE,
    Key,
)
from flwr.compat.common.recorddict_compat import fitres_to_recorddict

from fedsyn.protocol.messages import DRAW, GRIDS, SHARES, Payload, Reply
from fedsyn.utils.errors import Declined

FACTOR, RANGE = "fedsyn-factor", "fedsyn-range"  # beside Flower's keys, in the stage that sums
OUT_OF_RANGE = "out_of_range"
WHOLE_RANGE = 2.0**40  # of a sum of whole numbers, which are added modulo 2⁵⁰ and never clipped
FLOWERS_MOD = "flwr.client.mod.secure_aggregation.secaggplus_mod"

# Flower would log several lines for every stage of every sum, some of them with its time.
logging.getLogger("flwr").addFilter(
    lambda line: line.levelno >= logging.WARNING or "secure_aggregation" not in line.pathname
)


class _OutOfRange(Exception):
    """Flower would clip the value, and say nothing."""


def take_part(message: Message, context: Context, stage: Any, work: Callable[[], Reply]) -> Reply:
    """Handle one stage. The one that collects the vectors does the `work`, and masks its reply."""
    done: list[Reply] = []

    def vector(request: Message, context: Context) -> Message:
        done.append(work())
        own, shares = done[0].payload.tensors, done[0].payload.values.get(SHARES, 0)
        if shares >= context.state[RECORD_KEY_STATE][Key.THRESHOLD]:
            raise Declined("The sum could be unmasked with too few of the shares of its noise.")
        flat = np.concatenate([own[name].double().numpy().ravel() for name in sorted(own)])
        if not (shares or (np.abs(flat) <= stage[RANGE]).all()):
            raise _OutOfRange
        return Message(as_fit_result([flat * stage[FACTOR]]), reply_to=request)

    # The mod acts on plain `train` alone, and takes the record apart.
    request = Message(RecordDict(), reply_to=message)
    request.__dict__["_metadata"] = copy(message.metadata)
    request.metadata.message_type = "train"
    request.content[RECORD_KEY_CONFIGS] = ConfigRecord(dict(stage))
    try:
        with strong_masks(FLOWERS_MOD) as flower, _exact(flower, stage.get(RANGE) == WHOLE_RANGE):
            record = flower.secaggplus_mod(request, context, vector).content[RECORD_KEY_CONFIGS]
    except _OutOfRange:
        return Reply(Payload({OUT_OF_RANGE: True}), done[0].usage)
    if not done:
        return Reply(masking=record)
    import torch

    parts = [
        torch.frombuffer(bytearray(p), dtype=torch.uint8) for p in record[Key.MASKED_PARAMETERS]
    ]
    shapes = {name: list(own.shape) for name, own in done[0].payload.tensors.items()}
    tensors = dict(zip(("weight", "vector"), parts, strict=True))
    values = done[0].payload.values
    told = {key: values[key] for key in (GRIDS, DRAW) if SHARES in values}
    return Reply(Payload({"shapes": shapes, **told}, tensors), done[0].usage)


def as_fit_result(arrays: list[np.ndarray]) -> RecordDict:
    """The weight is 1, so that Flower's weighted mean is a plain one."""
    return fitres_to_recorddict(
        FitRes(Status(Code.OK, ""), ndarrays_to_parameters(arrays), 1, {}), True
    )


@contextmanager
def strong_masks(module: str) -> Iterator[Any]:
    """Flower folds a mask's key into 32 bits for a Mersenne Twister, so a server could try all."""
    flower: Any = import_module(module)
    weak, flower.pseudo_rand_gen = flower.pseudo_rand_gen, masks_from
    try:
        yield flower
    finally:
        flower.pseudo_rand_gen = weak


@contextmanager
def _exact(flower: Any, is_whole: bool) -> Iterator[None]:
    """Flower's own quantisation clips, and has only 31 bits."""

    def shifted(arrays: list[np.ndarray], range: float, levels: int) -> list[np.ndarray]:
        return [array.astype(np.int64) + int(range) for array in arrays]

    usual, flower.quantize = flower.quantize, shifted if is_whole else flower.quantize
    try:
        yield
    finally:
        flower.quantize = usual


def masks_from(key: bytes, modulus: int, shapes: list[tuple[int, ...]]) -> list[np.ndarray]:
    """Draw masks uniformly below `modulus`, a power of two, by AES-256 in counter mode."""
    cipher = Cipher(algorithms.AES(hashlib.sha256(key).digest()), modes.CTR(bytes(16))).encryptor()
    words = (np.frombuffer(cipher.update(bytes(8 * math.prod(s))), np.int64) for s in shapes)
    return [(own & (modulus - 1)).reshape(shape) for own, shape in zip(words, shapes, strict=True)]
