"""The contract for import-linter that keeps a package's modules to itself."""

from importlinter import Contract, ContractCheck, output


def _package(module):
    return module.split(".")[:2]


class FrontDoors(Contract):
    def check(self, graph, verbose):
        inner = [m for m in graph.modules if m.count(".") > 1 and not graph.find_children(m)]
        # Each of these is imported by name, so that one feature's private names break no other.
        inner = [module for module in inner if not module.startswith("shoal.compat.")]
        found = [
            f"{importer} imports {module}"
            for module in inner
            for importer in graph.find_modules_that_directly_import(module)
            if _package(importer) != _package(module)
        ]
        return ContractCheck(kept=not found, metadata={"found": sorted(found)})

    def render_broken_contract(self, check):
        for line in check.metadata["found"]:
            output.print_error(line)
