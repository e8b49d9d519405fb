"""A call from a CPU program to Python, through XLA's foreign function interface.

JAX makes Python wait for a CPU program that holds one of its own callbacks, and keeps that program
out of the persistent compilation cache. Neither is so for this call. The program names its receiver
by a number that counts this process's lowerings, so a second launch makes the same program.

It uses `cffi` since a `ctypes` callback that Ctrl-C interrupts returns an undefined pointer.
"""

import functools
import itertools
import traceback
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import cffi
import jax
import numpy as np
from jaxlib.xla_client import ArrayImpl
from jaxtyping import Array, Int32

from eqtools._logger._warnings import AFTER_CLOSING, Warnings

Receive: TypeAlias = Callable[[Int32[np.ndarray, "*members words"]], None]

_TARGET = "eqtools_send"
_VERSION = 0, 1
_INTERNAL_ERROR = 13

# The leading fields of the structs in jaxlib's `xla/ffi/api/c_api.h`, whose layout is stable.
_STRUCTS = """
typedef struct { size_t size; void *more; int major, minor; } Version;
typedef struct { size_t size; Version version; } Metadata;
typedef struct { size_t size; int type; void *next; Metadata *metadata; } Query;
typedef struct { size_t size; void *more; char *message; int code; } Error;
typedef struct { size_t size; void *more; Version version; void *own; void *(*fail)(Error *); } Api;
typedef struct { size_t size; void *more; int dtype; int32_t *data; int64_t rank, *dims; } Buffer;
typedef struct { size_t size; void *more; int64_t count; int *types; Buffer **items; } Buffers;
typedef struct { size_t size; Query *query; Api *api; void *context; int stage; Buffers in_; } Call;
"""
_METADATA_QUERY = 1

_receivers: weakref.WeakValueDictionary[int, Receive] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def is_available() -> bool:
    """Whether XLA accepts the handler. It may drop a version of the interface after a year."""
    return _handler() is not None


def call(receive: Receive, words: Int32[Array, "*members words"]) -> None:
    """Make the program give `receive` a copy of `words`. The caller must keep `receive` alive."""
    _receivers[number := next(_numbers)] = receive
    jax.ffi.ffi_call(_TARGET, (), has_side_effect=True)(np.int32(number), words)


def _gone(_: object) -> None:
    """Stands for a receiver whose logger was closed, and whose program was dropped as it ran."""
    Warnings().once("closed", AFTER_CLOSING)


@functools.cache
def _handler() -> object | None:
    ffi: Any = cffi.FFI()
    ffi.cdef(_STRUCTS)

    def handle(call: Any) -> Any:
        if call.query and call.query.type == _METADATA_QUERY:
            version = call.query.metadata.version
            version.size, (version.major, version.minor) = ffi.sizeof("Version"), _VERSION
        else:
            number, words = call.in_.items[0:2]
            copy = np.empty(list(words.dims[0 : words.rank]), np.int32)
            ffi.memmove(copy, words.data, copy.nbytes)
            _receivers.get(number.data[0], _gone)(copy)
        return ffi.NULL

    def fail(_: type, error: BaseException, trace: Any) -> Any:
        """Fail the program, as an exception in one of JAX's callbacks does."""
        text = ffi.new("char[]", "".join(traceback.format_exception(error)).encode())
        details = ffi.new("Error *", [ffi.sizeof("Error"), ffi.NULL, text, _INTERNAL_ERROR])
        return trace.tb_frame.f_locals["call"].api.fail(details)

    # `fail` finds `call` in the lambda's frame, which the runtime type checks do not wrap.
    handler = ffi.callback("void *(Call *)", lambda call: handle(call), onerror=fail)
    try:
        jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(int(ffi.cast("size_t", handler))))
    except jax.errors.JaxRuntimeError:
        return None
    _wait_without_the_gil()
    return handler


def _wait_without_the_gil() -> None:
    """Mend the one method of an array that waits for it with the GIL, which the handler needs."""
    pointer = ArrayImpl.unsafe_buffer_pointer
    ArrayImpl.unsafe_buffer_pointer = lambda self: pointer(self.block_until_ready())
