"""The forms that a kernel can take, and the choice between them.

An accelerator's compiler fuses any number of plain sums into the pass that makes their operands.
XLA's CPU backend fuses no reduction with another and multiplies matrices slowly, so there a kernel
is written with one reduction of many results, and with indexed additions. All forms give the same
numbers, up to rounding. The accelerator's has no loop and no branch.
"""

import enum
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import PyTree

from eqtools._kernels._later import later
from eqtools._tree._sharding import manual_axes


class Form(enum.Enum):
    ACCELERATOR = enum.auto()
    CPU = enum.auto()
    ONE_CPU = enum.auto()
    """Like `CPU`, with small leaves copied together, which would gather a sharded leaf.

    That backend spends more on compiling and launching a kernel than on copying a small leaf.
    """


def form_here() -> Form:
    """The form that suits this process's devices."""
    if jax.default_backend() != "cpu":
        return Form.ACCELERATOR
    return Form.ONE_CPU if jax.device_count() == 1 and not manual_axes() else Form.CPU


def in_form(form: Form, program: Callable[..., PyTree], *arguments: PyTree) -> Any:
    """`program(form, *arguments)`, but in the accelerator's form if it is lowered for one.

    A machine that has only a CPU can still compile or export for a pod.
    """
    default = partial(program, Form.ACCELERATOR)
    if form is Form.ACCELERATOR:
        return default(*arguments)
    types = []

    def on_cpu(*arguments: PyTree) -> PyTree:
        results = program(form, *arguments)
        types.append(jax.tree.map(jax.typeof, results))
        return results

    def elsewhere(*arguments: PyTree) -> PyTree:
        # Tracing this form takes longer than tracing the CPU's, and it is seldom wanted. But the
        # axes of a `shard_map` or a `pmap` are in scope only now.
        return default(*arguments) if manual_axes() else later(default, types[0], *arguments)

    return jax.lax.platform_dependent(*arguments, cpu=on_cpu, default=elsewhere)


def replicated(kernel: Callable[..., PyTree], *arguments: PyTree) -> Any:
    """Run a kernel whose results are small, and replicate them.

    On an Explicit mesh the kernel's own layout is left to the compiler. On an Auto mesh a split of
    the results would spread to all other readings, at a collective for each.
    """
    meshes = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arguments)]
    if mesh := next((mesh for mesh in meshes if mesh.explicit_axes), None):
        free = jax.sharding.auto_axes(kernel, axes=mesh.explicit_axes, out_sharding=PartitionSpec())
        with jax.sharding.use_abstract_mesh(mesh):
            return free(*arguments)
    results = kernel(*arguments)
    if mesh := next((mesh for mesh in meshes if mesh.auto_axes and not mesh.manual_axes), None):
        return jax.lax.with_sharding_constraint(results, NamedSharding(mesh, PartitionSpec()))
    return results
