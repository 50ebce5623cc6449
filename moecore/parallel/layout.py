"""What each dimension of a device mesh means for the experts."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from moecore.torch_private import group_of_whole_mesh

Dimension = str | int | None


class Layout:
    """The roles are ``node``, ``expert``, ``width`` and ``replica``. One that has no dimension has size one.

    The experts are divided along ``node`` first, and each node's along ``expert``.
    """

    def __init__(self, mesh: DeviceMesh, named: Mapping[str, Dimension]) -> None:
        self.mesh, self.dims = mesh, _dimensions(mesh, named)
        self.ranks = mesh.mesh
        if self.dims.get("node", -1) > self.dims.get("expert", 0):
            raise ValueError("expert_dim must name its two dimensions in the mesh's order: across nodes, then within")
        if any((self.ranks.diff(dim=dim) < 0).any() for dim in range(mesh.ndim)):
            raise ValueError(f"the mesh's ranks must rise along each dimension, but are {self.ranks.tolist()}")
        self.coordinate = list(mesh.get_coordinate() or ())
        self.groups = {role: mesh.get_group(dim) for role, dim in self.dims.items()}
        self._sizes = {role: group.size() for role, group in self.groups.items()}

    def __deepcopy__(self, memo: object) -> Layout:
        return self  # A process group cannot be copied.

    def size(self, role: str) -> int:
        return self._sizes.get(role, 1)

    def index(self, role: str) -> int:
        return self.coordinate[self.dims[role]] if role in self.dims else 0

    def block(self, experts: range, role: str, index: int | None = None) -> range:
        """One rank's part of ``experts`` along a dimension, as DTensor divides: the last rank may have fewer."""
        length = -(-len(experts) // self.size(role))
        return experts[length * (self.index(role) if index is None else index) :][:length]

    def own_experts(self, num_experts: int) -> range:
        return self.block(self.block(range(num_experts), "node"), "expert")

    def placements(self, width_axis: int) -> list[Placement]:
        by_role = {"node": Shard(0), "expert": Shard(0), "width": Shard(width_axis), "replica": Replicate()}
        return [by_role[role] for role in sorted(self.dims, key=self.dims.__getitem__)]

    def exchange(self) -> tuple[dist.ProcessGroup, list[int]] | None:
        """The ranks that together hold a copy of one node's experts, and each one's index along ``expert``."""
        roles = [role for role in ("expert", "width") if role in self.dims]
        roles = [role for role in roles if self.size(role) > 1] or roles[:1]
        if not roles:
            return None
        group: dist.ProcessGroup | None
        if len(roles) == 1:
            group = self.groups[roles[0]]
        elif self.size("expert") * self.size("width") == dist.get_world_size():
            group = dist.group.WORLD
        else:
            group = group_of_whole_mesh(self.part(roles))
        assert group is not None
        if "expert" not in self.dims:
            return group, [0] * group.size()
        places = [(self.ranks == rank).nonzero()[0] for rank in dist.get_process_group_ranks(group)]
        return group, [int(place[self.dims["expert"]]) for place in places]

    def part(self, roles: Collection[str]) -> DeviceMesh:
        """This rank's slice of the mesh, along the dimensions that have these roles."""
        dims = sorted(self.dims[role] for role in roles)
        if len(dims) == self.mesh.ndim:
            return self.mesh
        if not (names := self.mesh.mesh_dim_names):
            raise ValueError(f"a mesh with {', '.join(self.dims)} dimensions needs mesh_dim_names")
        return self.mesh[tuple(names[dim] for dim in dims)]

    def without_replicas(self, parameter: DTensor) -> nn.Parameter:
        """The same values as a parameter of one replica, which FSDP2 can then divide among the replicas."""
        local = parameter.to_local().detach()
        if roles := self.dims.keys() - {"replica"}:
            placements = [each for dim, each in enumerate(parameter.placements) if dim != self.dims["replica"]]
            shape, stride = parameter.shape, parameter.stride()
            local = DTensor.from_local(local, self.part(roles), placements, shape=shape, stride=stride)
        return nn.Parameter(local, parameter.requires_grad)

    def add_up(self, values: Tensor) -> Tensor:
        """Replace ``values`` with their sum over the mesh."""
        for group in self.groups.values():
            if group.size() > 1:
                dist.all_reduce(values, group=group)
        return values


def _dimensions(mesh: DeviceMesh, named: Mapping[str, Dimension]) -> dict[str, int]:
    names = list(mesh.mesh_dim_names or range(mesh.ndim))
    dims: dict[str, int] = {}
    for role, name in named.items():
        if name is None:
            continue
        if name not in names and name not in range(mesh.ndim):
            keyword = "expert" if role == "node" else role
            raise ValueError(f"{keyword}_dim={name!r}, but the mesh's dimensions are {names}")
        dim = name if isinstance(name, int) else names.index(name)
        if dim in dims.values():
            raise ValueError(f"the mesh's dimension {name!r} can have only one role, but has two in {dict(named)}")
        dims[role] = dim
    rest = [dim for dim in range(mesh.ndim) if dim not in dims.values()]
    if len(rest) == 1 and "expert" not in dims:
        dims["expert"] = rest.pop()
    if rest:
        raise ValueError(
            f"the mesh's dimensions {[names[dim] for dim in rest]} have no role. Name them with expert_dim, "
            "replica_dim or width_dim, or pass a slice of the mesh without them"
        )
    return dims
