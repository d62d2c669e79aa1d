"""Keeps other frameworks from computing during a trace. JAX's tracing would run a PyTorch step for real."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

from convmagic.planning import CallError

_KERAS_LOOPS = ("fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch")


@contextlib.contextmanager
def only_jax(function: Any) -> Iterator[None]:
    with _without_torch(), _without_tensorflow(), _keras_unchanged(function):
        yield


def _refuse(name: str) -> NoReturn:
    raise CallError(f"only JAX calls can be checked, and this one uses {name}; type one on JAX or NumPy arrays")


def _without_torch() -> Any:
    torch: Any = sys.modules.get("torch")
    if torch is None:
        return contextlib.nullcontext()

    class Refusing(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, *args: Any, **kwargs: Any) -> NoReturn:
            _refuse("PyTorch")

    return Refusing()


@contextlib.contextmanager
def _without_tensorflow() -> Iterator[None]:
    """In a graph of their own, its operations are recorded or rejected, and never run."""
    tensorflow = sys.modules.get("tensorflow")
    if tensorflow is None:
        yield
        return
    with tensorflow.Graph().as_default() as graph:
        try:
            yield
        except Exception as error:
            if graph.get_operations() or "EagerTensor" in str(error) or "eager mode" in str(error):
                _refuse("TensorFlow")
            raise
    if graph.get_operations():
        _refuse("TensorFlow")


@contextlib.contextmanager
def _keras_unchanged(function: Any) -> Iterator[None]:
    """Keras's loops empty a model's variables while they run, and a trace would leave them so."""
    keras: Any = sys.modules.get("keras")
    with contextlib.ExitStack() as stack:
        if hasattr(keras, "StatelessScope"):
            from unittest.mock import patch

            if isinstance(getattr(function, "__self__", None), keras.Model) and function.__name__ in _KERAS_LOOPS:
                _refuse("a Keras loop")
            for name in _KERAS_LOOPS:
                stack.enter_context(patch.object(keras.Model, name, lambda *args, **kwargs: _refuse("a Keras loop")))
            stack.enter_context(keras.StatelessScope(initialize_variables=False))
        yield
