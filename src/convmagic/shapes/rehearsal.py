"""Runs a PyTorch module's forward pass on shapes alone, to find a conv that would fail."""

import contextlib
import copy
import re
import sys
from typing import Any

from convmagic.probes import torch_convs
from convmagic.shapes import frames


def rehearse(function: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
    """Raises PyTorch's error for a conv whose shapes disagree, and nothing else. It works on a copy without data."""
    torch: Any = sys.modules.get("torch")
    if torch is None or not isinstance(function, torch.nn.Module):
        return

    def hollow(value: Any) -> Any:
        return value.detach().to("meta") if isinstance(value, torch.Tensor) else value

    class Hollow(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, func: Any, types: Any, given: Any = (), named: Any = None) -> Any:
            # Whatever real tensor the code reaches by itself stays as it is, too.
            with torch._C.DisableTorchFunction():
                given, named = torch.utils._pytree.tree_map(hollow, (given, named or {}))
                if re.fullmatch(torch_convs.FUNCTION, getattr(func, "__name__", "")) and len(given) > 1:
                    _check_conv(torch, func, given, named)
                return func(*given, **named)

    try:
        memo: dict[int, Any] = {id(t): hollow(t) for t in (*function.parameters(), *function.buffers())}
        for module in function.modules():  # hooks write to the user's own variables
            memo |= {id(hooks): type(hooks)() for name, hooks in vars(module).items() if name.endswith("_hooks")}
            memo |= {id(t): hollow(t) for t in vars(module).values() if isinstance(t, torch.Tensor)}
        model = copy.deepcopy(function, memo)
        with torch.no_grad(), torch.device("meta"), Hollow():
            model(*args, **kwargs)
    except Exception as error:
        if frames.read(error):
            raise


def _check_conv(torch: Any, func: Any, given: Any, named: dict[str, Any]) -> None:
    """Without data PyTorch skips some of its checks, and words the others differently."""
    x, w, *rest = given
    groups, name = rest[4] if len(rest) > 4 else named.get("groups", 1), func.__name__
    seen = frames.in_torch("torch", {"input": x, "weight": w, "groups": groups}, int(name[-2]), "transp" in name)
    if not seen.disagreement:
        if x.dtype != w.dtype and not any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
            raise RuntimeError(f"Input type ({x.dtype}) and weight type ({w.dtype}) should be the same")
        with contextlib.suppress(RuntimeError):
            func(*given, **named)
            return
    # It is about to fail, so these views of one number are never computed with.
    real = [torch.zeros((), dtype=t.dtype, device="cpu").expand(t.shape) for t in (x, w)]
    func(*real, *(None if isinstance(value, torch.Tensor) else value for value in rest), **named)
