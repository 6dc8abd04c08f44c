"""Parse qualifiers: clauses that declare a symbol's domain, such as "where k is an integer" or "for all real x"."""

import re

from rewards.checker.prose import strip_text_commands

_SYMBOLS = r"[a-zA-Z](?:_\{?\d\}?)?(?: ?, ?[a-zA-Z](?:_\{?\d\}?)?){0,3}(?![a-zA-Z])"
_MEMBERSHIP = r" ?(?:\\in|∈) ?(?:\\math(?:bb|bf) ?)?(?:\{ ?[ZNRQ] ?\}|[ZNRQ])(?: ?[_^] ?(?:\{[^{}]{0,12}\}|\S)){0,2}"
_DOMAIN_WORDS = (
    r"(?:(?:an?|any|some|all|positive|non-?negative|real|natural|arbitrary|rational) ){0,4}"
    r"(?:integers?|numbers?|constants?|reals?)"
)
_INTRODUCTION = r"(?:\b(?:where|with|for(?: all| any| every| each| some)?)\b|\\forall|其中) ?"
_QUALIFIER = re.compile(
    rf"(?<=\S)(?: ?[,;] ?| ?(?=\()| (?![a-zA-Z] ?,))"  # in "2 pi n, n in Z", the first n is a factor
    rf"(?P<bracket>(?:\\left)?\( ?)?(?:(?:{_INTRODUCTION})?{_SYMBOLS}{_MEMBERSHIP}"
    rf"|{_INTRODUCTION}(?:{_DOMAIN_WORDS} {_SYMBOLS}|{_SYMBOLS} (?:(?:is|are) )?{_DOMAIN_WORDS})"
    rf"|for (?:all|any|every) {_SYMBOLS}|(?:{_INTRODUCTION})?n ?(?:\\geq?|\\geqslant|≥) ?1)"
    r"(?(bracket) ?(?:\\right)?\))(?=$| ?[,;]| (?:and|or)\b)"
)
_SET_BUILDER = re.compile(r"(?:\\left)?\\\{ ?(?:[a-z] ?(?:\||\\mid|:) ?(?=[a-z] ?=))?(.*[^t])(?:\\right)?\\\}")
_INEQUALITY = re.compile(r"[<>≤≥]|\\[lg]eq?(?:slant)?(?![a-z])")


def split_qualifiers(text: str) -> tuple[str, dict[str, str]]:
    """Return normalized `text` without its qualifiers, and the domain of each declared symbol: Z, N, Q or R."""
    if not re.search(r"\\in(?![a-z])|∈|\b(?:for|where|with)\b|n ?(?:\\ge|≥)", text):
        return text, {}
    stripped = " ".join(strip_text_commands(text).split())
    if (set_builder := _SET_BUILDER.fullmatch(stripped)) and re.search(r"\\pi|π|°", stripped):
        stripped = re.sub(r"\||\\mid\b|:", ",", set_builder[1]).strip()
    domains: dict[str, str] = {}
    for match in _QUALIFIER.finditer(stripped):
        if re.search(r"\b(?:and|or)$", stripped[: match.start()]):  # an operand of a condition, not a qualifier
            return text, {}
        declaration = re.sub(r"\ba (?=real|const|pos|non|nat|rat|num)", "", re.split(r"\\in|∈", match[0])[0])
        domains |= dict.fromkeys(
            re.findall(r"(?<![a-zA-Z])[a-zA-Z](?![a-zA-Z])", declaration), _classify_domain(match[0])
        )
    unqualified = _QUALIFIER.sub("", stripped)
    restricts_range = (
        _INEQUALITY.search(unqualified) and set(domains.values()) != {"R"} and not re.search(r"\\pi|π", unqualified)
    )
    return (unqualified, domains) if domains and not restricts_range else (text, {})


def _classify_domain(qualifier: str) -> str:
    if membership := re.search(r"(?:\\in|∈)[^ZNRQ]*([ZNRQ])(.*)", qualifier):
        return "N" if membership[1] == "Z" and re.search(r"[+>≥]|\\ge", membership[2]) else membership[1]
    if re.search(r"\\ge|≥", qualifier):
        return "N"
    if "integer" in qualifier or "natural" in qualifier:
        return "N" if re.search("positive|negative|natural", qualifier) else "Z"
    return "Q" if "rational" in qualifier else "R"
