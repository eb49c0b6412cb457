"""Forces the GPU kernels' plans, and says which ran. See src/plan/steering.hpp."""

import contextlib

from atrous._native import ops

KERNELS = ("forward", "input_gradient", "weight_gradient")


@contextlib.contextmanager
def steered(forward="", input_gradient="", weight_gradient="", multiprocessors=0):
    """Each kernel runs its cheapest plan that has these words, such as "columns=128 compact=1"."""
    ops._steer_plans(forward, input_gradient, weight_gradient, multiprocessors)
    try:
        yield
    finally:
        ops._stop_steering()


def chosen(kernel):
    """The kernel's latest plan under `steered`, or "" if it has not run there."""
    return ops._chosen_plan(kernel)


def offered(kernel):
    """Every plan that it could have been."""
    return ops._offered_plans(kernel).splitlines()


def fields(plan):
    return {name: int(value) for name, value in (word.split("=") for word in plan.split())}
