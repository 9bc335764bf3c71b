"""The rule `routed_rows`: a kernel that feeds a grouped matmul stops at the rows that tokens were routed to.

A rank's experts get a buffer for the worst routing, of which about one row in `ranks` is used.
"""

from collections.abc import Collection
from typing import NamedTuple

from torch.fx import Node

from ascend_compile.codegen.group import is_view, meaning_of
from ascend_compile.codegen.program import Operand, dtype_name
from ascend_compile.fx.nodes import arguments, op_name, reachable, val
from ascend_compile.fx.sizes import static
from ascend_compile.passes import aliasing
from ascend_compile.vendor.experts import COUNTS, ENDS, MATMUL

ROUTED_ROWS = "routed_rows"
_LISTS = {ENDS: "group_ends", COUNTS: "group_counts"}
_MOST_EXPERTS = 1024


class Groups(NamedTuple):
    """A grouped matmul's list, which gives each expert's rows."""

    node: Node
    operand: Operand


def leads_to_a_grouped_matmul(node: Node) -> bool:
    """By way of row-wise work alone."""
    row_wise = reachable([node], lambda each: (x for x in each.users if is_view(x) or meaning_of(x)))
    return any(op_name(user) in MATMUL.names for each in row_wise for user in each.users)


def groups_that_bound(results: Collection[Node], last: Node) -> Groups | None:
    """The list beyond whose total nothing reads these results, if it is final by the node `last`."""
    found = {_groups_of(user, result) for result in results for user in result.users}
    if len(found) != 1 or not (groups := found.pop()) or not groups.node < last:
        return None
    return groups if aliasing.written_owners(last.graph).isdisjoint(aliasing.owners([groups.node])) else None


def _groups_of(user: Node, result: Node) -> Groups | None:
    if op_name(user) not in MATMUL.names:
        return None
    named = dict(arguments(user))
    rows = [*named.pop("x"), *(named.pop("per_token_scale") or ())]
    others = [x for value in named.values() for x in (value if isinstance(value, list) else [value])]
    groups, name = named["group_list"], _LISTS.get(named["group_list_type"] or ENDS)
    is_by_rows = named["group_type"] == 0 and len(arguments(user)["x"]) == 1
    if not (is_by_rows and name and isinstance(groups, Node) and result in rows and result not in others):
        return None
    experts = static(val(groups).shape[0])
    if not (experts and experts <= _MOST_EXPERTS and val(groups).stride() == (1,)):
        return None
    return Groups(
        groups, Operand(name, "shared", dtype_name(val(groups).dtype), ((experts, 1),) * (experts > 1))
    )
