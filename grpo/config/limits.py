"""Limits on the nesting and the expanded size of YAML, checked on its node graph before any alias is expanded."""

from itertools import chain

from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from grpo.errors import InputError

MAX_DEPTH = 100  # of a recipe, and of a row of data
MAX_YAML_VALUES = 100_000
MAX_YAML_CHARACTERS = 10_000_000


def check_yaml_size(root: Node, origin: str) -> None:
    """Raise InputError if `root` exceeds a limit, counting each alias as a copy of its anchor."""
    value_count = character_count = 0

    def visit_node(node: Node, ancestors: tuple[Node, ...]) -> None:
        nonlocal value_count, character_count
        value_count += 1
        if value_count > MAX_YAML_VALUES or character_count > MAX_YAML_CHARACTERS:
            raise InputError(
                f"{origin} expands to over {MAX_YAML_VALUES:,} values or {MAX_YAML_CHARACTERS:,} characters, with "
                "each YAML alias counted as a copy of its anchor. Use fewer nested aliases."
            )
        if isinstance(node, ScalarNode):
            character_count += len(node.value)
            return
        if node in ancestors:
            raise InputError(f"{origin} has a recursive YAML alias: the anchor &{node.anchor} contains itself.")
        if len(ancestors) == MAX_DEPTH:
            raise InputError(f"{origin} is nested over {MAX_DEPTH} levels deep.")
        path = (*ancestors, node)
        children = chain.from_iterable(node.value) if isinstance(node, MappingNode) else node.value
        for child in children:
            visit_node(child, path)

    visit_node(root, ())
