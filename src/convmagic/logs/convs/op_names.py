"""Reads JAX's operation names, such as `jit(step)/transpose(jvp(Net))/Conv_0/conv_general_dilated`."""

import itertools
import re

_PLUMBING = re.compile(
    r"while|scan|branch_\d+_fun|checkpoint|remat\d?|rematted_computation|closed_call|core_call"
    r"|custom_[jv][vj]p_call\w*|shard_map|shmap_body|p?jit"
)


def without_parameters(op_name: str) -> str:
    """Older JAX appends the primitive's parameters; XLA joins the names of merged operations with `;`."""
    return re.sub(r"(?<=conv_general_dilated)\[.*", "", op_name.partition(";")[0]).replace("/jit(main)", "")


def layer(op_name: str | None) -> str | None:
    scopes = (op_name or "").rpartition("/")[0]
    scopes = re.sub(r"\b(?:p?jit|pmap|xla_pmap)\([^()]*\)", "", scopes)
    scopes = re.sub(r"\b\w+\(|\)", "", scopes)
    scopes = re.sub(r"\bwhile/(?:body|cond)\b|\bcond/(?=branch_)", "", scopes)  # alone, these are the user's names
    names = (name for name in scopes.split("/") if name and not _PLUMBING.fullmatch(name))
    return "/".join(name for name, _ in itertools.groupby(names)) or None


def is_gradient(op_name: str | None) -> bool:
    # A checkpoint's forward pass is recomputed inside the transposed function.
    return op_name is not None and "transpose(" in op_name and "rematted_computation" not in op_name
