"""torch's private names stay in one file."""

import ast
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from moecore import torch_private

HOME = Path(torch_private.__file__)
FOR_SUBCLASSES = {"_parameters", "_buffers", "_modules", "_apply", "_load_from_state_dict"}
OWNERS = nn.Module(), torch.Tensor, torch.autograd.graph.Node, torch.amp.GradScaler, dist.ProcessGroup, dist.DeviceMesh


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names(source):
    """Those imported from torch, those reached through a name from torch, and the members of torch's objects."""
    nodes, from_torch, found = list(ast.walk(ast.parse(source))), set(), set()
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
            if path[0] == "torch":
                from_torch.add(alias.asname or alias.name.partition(".")[0])
                found.update(path)
    members = {name for owner in OWNERS for name in dir(owner)}
    for node in nodes:
        if isinstance(node, ast.Attribute) and (node.attr in members or ast.unparse(node).split(".")[0] in from_torch):
            found.add(node.attr)
    return {name for name in found if is_private(name)} - FOR_SUBCLASSES


def test_no_other_file_names_one():
    files = [path for path in HOME.parent.rglob("*.py") if path != HOME]
    found = {str(path): names for path in files if (names := private_names(path.read_text(encoding="utf-8")))}
    assert found == {}


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("import torch\ntorch._C.anything()", "_C"),
        ("import torch.distributed as dist\ndist.c10d._world", "_world"),
        ("from torch.utils._pytree import tree_map", "_pytree"),
        ("from torch import _dynamo", "_dynamo"),
        ("layer._forward_hooks", "_forward_hooks"),
    ],
)
def test_each_way_of_naming_one_is_seen(source, name):
    assert private_names(source) == {name}
