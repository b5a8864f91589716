"""The contract for import-linter that keeps torch's private names in `shoal.compat`."""

import ast
from pathlib import Path

from importlinter import Contract, ContractCheck, output

SOURCE = Path(__file__).parents[1] / "src" / "shoal"
# Python's and transformers' own, which are no part of torch.
OTHERS = {
    *("_asdict", "_current_frames", "_exit", "_fields", "_make", "_replace"),
    *("_apply_gate", "_apply_post_expert_norm", "_attn_implementation", "_init_weights"),
    *("_experts_implementation", "_weight_conversions"),
}
# Shoal's own classes have attributes of these names too, which they reach through `self`.
TORCHS = {"_base", "_buffers", "_modules", "_parameters", "_version"}


def _is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def _defined(tree):
    """The names that Shoal gives to its own methods and attributes."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef):
            for member in node.body:
                targets = getattr(member, "targets", [getattr(member, "target", member)])
                yield from (getattr(t, "id", getattr(t, "name", "")) for t in targets)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr


def _used(tree, own):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and _is_private(node.attr):
            path = ast.unparse(node)
            is_torchs = path.startswith(("torch.", "nn.", "dist.")) or (
                node.attr in TORCHS and path != f"self.{node.attr}"
            )
            if is_torchs or node.attr not in own:
                yield node.lineno, node.attr
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                if parts[0] == "torch":
                    yield from ((node.lineno, part) for part in parts if _is_private(part))


def private_uses(source=SOURCE):
    """Each private name outside `compat` that is neither Shoal's own nor one of `OTHERS`."""
    paths = [path for path in sorted(source.rglob("*.py")) if path.parent.name != "compat"]
    trees = {path: ast.parse(path.read_text(encoding="utf-8")) for path in paths}
    own = OTHERS.union(*map(_defined, trees.values()))
    return [
        f"{path.relative_to(source)}:{line} uses {name}"
        for path, tree in trees.items()
        for line, name in _used(tree, own)
    ]


class PrivateNames(Contract):
    def check(self, graph, verbose):
        return ContractCheck(kept=not (found := private_uses()), metadata={"found": found})

    def render_broken_contract(self, check):
        for line in check.metadata["found"]:
            output.print_error(line)
