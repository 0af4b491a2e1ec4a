"""What must stay the same for a summary to be reused: the model, and the rows of its row groups."""

import hashlib
from collections.abc import Sequence
from typing import Any

from passglm.lake.lake import Lake
from passglm.lake.plan import Group
from passglm.model.family import build_family
from passglm.model.formula import Model
from passglm.model.options import Options
from passglm_workers.expressions.tree import Name, Node, Operation, is_date
from passglm_workers.expressions.values import literals_of
from passglm_workers.reading.files import File


def model_settings(options: Options, lake: Lake) -> dict[str, Any]:
    """Priors, errors and the effort do not enter the summaries."""
    family = build_family(options)
    return {
        "formula": "".join(options.formula.split()),
        "family": [family.name, family.link.name, family.constant],
        **{name: getattr(options, name) for name in ("offset", "weights", "trials", "cluster", "by")},
        "method": options.method == "chebyshev",  # it keeps no summaries
        "where": lake.where and _undated(lake.where.tree),
    }


def model_shape(model: Model) -> dict[str, Any]:
    """What the same settings give on today's columns. A number may widen, unless its values are labels."""
    design = model.design
    return {
        "response": [design.response_text, model.success, list(design.required)],
        "terms": [term.name for term in model.terms],
        "factors": [[[each.text, str(each.kind(design.columns))] for each in block.factors] for block in design.blocks],
    }


def _undated(node: Node) -> Any:
    if not isinstance(node, Operation):
        return [node.column] if isinstance(node, Name) else "a date" if is_date(node) else repr(node)
    settings = map(_undated, literals_of(node)) if node.symbol == "in" else map(repr, node.arguments)
    return [node.symbol, *map(_undated, node.operands), *settings]


class RowKeys:
    """A digest for each row group, of all that decides its rows' values."""

    def __init__(self, lake: Lake, columns: Sequence[str]) -> None:
        self._keys: dict[tuple[str, int], str] = {}
        for file, footer in lake.members:
            assert isinstance(file, File)
            fields = [
                (each.name, each.id, each.stored_names, each.default)
                for each in file.fields or ()
                if each.name in columns
            ]
            labels = [pair for pair in file.partition if pair[0] in columns]
            own = digest(file.path, file.version, footer.checksum, digest(file.deleted), fields, labels)
            selections = lake.selections.get(file.path) or [()] * len(footer.row_groups)
            self._keys |= {(file.path, number): digest(own, number, each) for number, each in enumerate(selections)}
        #: The number of each key's row group in the lake.
        self.places = {self._keys[piece.name, piece.row_groups[0]]: k for k, piece in enumerate(lake.row_groups)}

    def of(self, group: Group) -> list[str]:
        return [self._keys[piece.name, number] for shard in group for piece in shard for number in piece.row_groups]


def digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]
