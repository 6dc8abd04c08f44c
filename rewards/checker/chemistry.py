"""Parse chemical formulas and reactions, which are sequences of elements and not commutative products."""

import re

_ELEMENTS = frozenset(
    """H He Li Be B C N O F Ne Na Mg Al Si P S Cl Ar K Ca Sc Ti V Cr Mn Fe Co Ni Cu Zn Ga Ge As Se Br Kr Rb Sr Y Zr Nb
    Mo Tc Ru Rh Pd Ag Cd In Sn Sb Te I Xe Cs Ba La Ce Pr Nd Pm Sm Eu Gd Tb Dy Ho Er Tm Yb Lu Hf Ta W Re Os Ir Pt Au Hg
    Tl Pb Bi Po At Rn Fr Ra Ac Th Pa U Np Pu""".split()
)
_MARKUP = re.compile(r"\\(?:ce|mathrm|text(?:rm|bf)?|rm|left|right)(?![a-zA-Z])|\((?:aq|s|l|g)\)|[{}\s]")
_ARROW = re.compile(r"\\(?:to|(?:long)?rightarrow|rightleftharpoons)(?![a-z])|->|[→⇌=]")
_SPECIES = re.compile(r"\d*((?:[A-Z][a-z]?|[()\[\]·]|_?(?:[2-9]|[1-9]\d)(?!\d))+)(?:\^\d?[+-])?")

Reaction = tuple[tuple[str, ...], ...]


def parse_chemicals(text: str) -> Reaction | None:
    """Return the sorted species on each side of a reaction. One formula, or a list of them, is a single side.

    Return None if `text` has anything else, or may be algebra such as P_2 V_2.
    """
    if len(text) > 300 or not re.search("[A-Z]", text):
        return None
    stripped = _MARKUP.sub("", _ARROW.sub("→", text)).replace(r"\cdot", "·")
    sides = [re.split(r"(?<!\^)(?<!\^\d)\+|,", side) for side in stripped.split("→")]
    matches = [_SPECIES.fullmatch(species) for side in sides for species in side]
    formulas = [match[1] for match in matches if match]
    if len(formulas) < len(matches) or not set(re.findall("[A-Z][a-z]?", "".join(formulas))) <= _ELEMENTS:
        return None
    if not any(map(_is_compound, formulas)):
        return None
    return tuple(tuple(sorted(species.replace("_", "") for species in side)) for side in sides)


def _is_compound(formula: str) -> bool:
    """Return whether `formula` is much more likely to be a chemical formula than a product of symbols."""
    elements = re.findall("[A-Z][a-z]?", formula)
    has_count, has_long_symbol = re.search(r"\d", formula), any(len(element) == 2 for element in elements)
    if len(elements) < 2:
        return bool(has_count) and elements[:1] in (["O"], ["Cl"], ["Br"])
    return bool(has_count and (has_long_symbol or {"H", "O"} & set(elements))) or (
        has_long_symbol and bool({"O", "Cl", "Br", "Na"} & set(elements))
    )
