"""Physical units: distinguish a unit after a number from a product of symbols, and convert between units."""

import re
import threading
from contextlib import suppress
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any, NamedTuple

from rewards.checker.notation import BARE_NAMES, MAGNITUDES, NUMBER_WORDS

# These are units even in italics. Any other short run of letters there is a product of symbols.
ABBREVIATIONS = frozenset(
    """mm cm dm km nm kg mg ml mL ms ns hr hrs min sec ft in yd mi lb lbs oz mph Hz kHz MHz GHz eV keV MeV kJ kW mW kV
    mV mA Pa kPa atm mol rad deg dB dBm bps kbps Mbps am pm sq st nd rd th""".split()
)
# Units that are recognized in prose, where any other word ends the number.
UNIT_WORDS = "|".join(sorted(ABBREVIATIONS - {"in", "am"})) + (
    "|(?:(?:kilo|centi|milli)?(?:met(?:er|re)|gram|lit(?:er|re))|second|minute|hour|day|week|month|year|degree|mile"
    "|yard|pound|ounce|cent|dollar|ohm|volt|watt|joule)s?|inch(?:es)?|feet|foot"
)
_SINGLE_LETTER_UNITS = frozenset("mgshlLVAWJNKCFTHMkΩÅ")  # units only in an upright font
_VALUE_MODIFIER = re.compile(
    r"\b(?:or|and|not|no|more|less|fewer|least|most|than|plus|minus|times \w|factorial|root|halves|thirds|quarters"
    r"|(?!months)\w+ths|tens|\w+illions|thousands|hundreds|maybe|if|when|for|where|is|are|squared$|cubed$)\b|[或和且不至的百]|分之|以[上下内]"
)
_UPRIGHT = re.compile(r"\\(?:text(?:rm|normal|bf|it)?|mathrm|mbox|operatorname)\s*\{((?:[^{}]|\{[^{}]*\})*)\}")
_FRACTION = re.compile(r"\\frac\{(\\(?:text|mathrm)\{[^{}]*\})\}\{(\\(?:text|mathrm)\{[^{}]*\}(?:\^\d)?)\}$")
_NUMBER_END = re.compile(
    r"(?:(?<=[\d)}%])|(?<=\\pi)|(?<=π)|(?<=\d[a-z])(?= ?\\text))"
    r"\s*(?=°\s?[CF]|°\s*\\|\\(?:text|mathrm|mbox|mu|Omega)|[^\W\d_])"
)
_SYNONYMS = {"°C": "degC", "°F": "degF", "米": "m", "厘米": "cm", "千米": "km", "毫米": "mm", "千克": "kg", "克": "g"}
_SYNONYMS |= {"小时": "hour", "分钟": "minute", "秒": "second", "天": "day"}
_SYNONYMS |= {"分米": "dm", "公里": "km", "公斤": "kg", "吨": "tonne", "升": "liter", "毫升": "mL", "公顷": "hectare"}
_SYNONYMS |= {"时": "hour", "周": "week", "年": "year", "个月": "month", "元": "yuan", "角": "jiao"}
_SYNONYMS |= {"kmph": "kph", "Nm": "joule"}  # pint reads Nm as a yarn count
_POWERS = dict.fromkeys(("square", "sq", "squared", "平方"), "^2") | dict.fromkeys(("cubic", "cubed", "立方"), "^3")
_UNIT_TOKEN = re.compile(r"(°?[^\W\d_]+)(?:\s*\^\s*\{?\s*(-?\d)\s*\}?)?|([/()^])")
_REPEATED_EXPONENT = re.compile(r"\d[\s})]*(?:\^|squared|cubed)|\*\s*\*")
# Abbreviations that are also common products in physics: mass times gravity, mass times length, charge times voltage.
_SYMBOL_PRODUCT = re.compile(
    r"\\mu|[a-zA-Z] ?\\cdot|(?:m[glLsVAW]|nm|ns|dm|eV|kV|Pa|hr|yd|am|pm|sq|st|nd|rd|th)(?![a-zA-Z])"
)
_DECIMAL_END = re.compile(r"(?:^|[\s=≈-])[\d.]+(?: ?(?:\\times|\\cdot|[*×]) ?10\^\{?-?\d+\}?|e-?\d+)?$")
_TIME_OF_DAY = re.compile(r"(?P<hour>[01]?\d|2[0-3])(?::(?P<minute>[0-5]\d))?(?P<period>[ap]m)?", re.ASCII)
_DIRECTION = re.compile(
    r"\b(?:north|south|east|west|left|right|up|down|above|below|increase|decrease|profit|gain|loss|forward|backward"
    r"|clockwise|counterclockwise|anticlockwise|before|after|early|late|faster|slower|bce?\b|ad\b)|[东西南北左右盈亏]"
)
_SUFFIX_SYMBOLS = {"degree": "°", "degrees": "°", "deg": "°", "度": "°", "percent": "%", "per cent": "%"}
_registry_lock = threading.Lock()


class Quantity(NamedTuple):
    """The text of an amount and of its unit."""

    amount: str
    unit: str
    is_ambiguous: bool = False  # the unit may be a product of symbols, as in 3mg


def split_unit(text: str, allow_italic: bool) -> Quantity | None:
    r"""Split normalized "5 \text{ cm}" into ("5", "cm"). Return None if `text` does not end in a unit.

    With `allow_italic`, a single letter without a text command, such as the m of "5 m", also counts as a unit.
    """
    text = re.sub(r"\b([ap])\.m\b\.?", r"\1m", _FRACTION.sub(r"\1/\2", text))
    for boundary in list(_NUMBER_END.finditer(text))[-6:]:
        amount, suffix = text[: boundary.start()], re.sub(r"\\Omega|Ω", r"\\text{ohm}", text[boundary.start() :])
        unit = " ".join(_UPRIGHT.sub(r" \1", _UPRIGHT.sub(r" \1", suffix)).split()).replace("° ", "°")
        unit = re.sub(r"[A-Z][a-z]{3,}|\b[AP]M\b", lambda word: word[0].lower(), unit).replace("k ohm", "kiloohm")
        is_upright, is_spaced = re.search(r"\\(?!cdot|mu)", suffix) is not None, suffix[0] == " "
        if len(unit) > 40:
            continue
        if not _is_unit(
            unit, is_upright="\\" in suffix, is_spaced=is_spaced, allow_italic=allow_italic or unit.startswith("m/s")
        ):
            if unit in _SINGLE_LETTER_UNITS and re.fullmatch(r"-?[\d.]+", amount):
                return Quantity(amount, unit, is_ambiguous=True)
            continue
        while magnitude := re.match(rf"({'|'.join(MAGNITUDES)})(?![a-z米克瓦])\s*", unit):
            amount, unit = f"{amount}*10^{{{MAGNITUDES[magnitude[1]]}}}", unit[magnitude.end() :]
        if unit in _SUFFIX_SYMBOLS:
            return Quantity(amount + _SUFFIX_SYMBOLS[unit], "")
        is_plain_text = is_spaced and _DECIMAL_END.search(amount) and not re.search(r"\\|^\w\w\^", unit)
        is_explicit = is_upright or is_plain_text or "/s" in unit
        return Quantity(amount, unit, not is_explicit and _SYMBOL_PRODUCT.match(unit) is not None)
    return None


def parse_time_of_day(text: str) -> tuple[int, str] | None:
    """Return the minutes since midnight as written, and "am", "pm" or "". Return None if `text` is not a time."""
    match = _TIME_OF_DAY.fullmatch(re.sub(r"\\[a-z]+|[{}\s.]", "", text).lower()) if len(text) < 80 else None
    if not match or not (match["minute"] or match["period"]) or (match["period"] and int(match["hour"]) > 12):
        return None
    if re.search(r"\d\.\d|\\(?!text|math|mbox)|\}\s*\{", text):
        return None
    hour = int(match["hour"])
    if match["period"]:
        hour = hour % 12 + (12 if match["period"] == "pm" else 0)
    return 60 * hour + int(match["minute"] or 0), match["period"] or ""


def is_physical(unit: str) -> bool:
    """Return whether `unit` is a unit symbol, as opposed to a currency or a counted noun. It does not load pint."""
    first_word = re.split(r"[^°\w]", unit)[0]
    return first_word in ABBREVIATIONS or first_word in _SINGLE_LETTER_UNITS or first_word in _SYNONYMS


def _is_unit(unit: str, is_upright: bool, is_spaced: bool, allow_italic: bool) -> bool:
    words = re.findall(r"[^\W\d_]+", unit.replace(r"\cdot", " ").replace(r"\mu", " "))
    if not words or not re.fullmatch(r"(?:[^\W\d_]|[\s/*·.°()-]|\\cdot|\\mu|\^\s?\{?\s?-?\d\s?\}?)+", unit):
        return False
    if words[0] in ("squared", "cubed") or _VALUE_MODIFIER.search(re.sub(r" (squared|cubed)$", "", unit)):
        return False
    if unit.count("(") != unit.count(")") or re.search(r"\w\(", unit) or _REPEATED_EXPONENT.search(unit):
        return False
    if any((word in BARE_NAMES and word not in ABBREVIATIONS) or word in NUMBER_WORDS for word in words):
        return False
    if re.fullmatch("a?b?c?d?x?y?z?", words[0]) and len(words[0]) > 1 and words[0] != "cd":  # a product such as abc
        return False
    if unit.startswith("°") or words[0] in ABBREVIATIONS or words[0] >= "一":
        return True
    if len(words[0]) == 1:
        return words[0] in _SINGLE_LETTER_UNITS and (
            is_upright or (allow_italic and words[0] in "mgsVAJWNK" and (is_spaced or "/" in unit))
        )
    return is_upright or (is_spaced and len(words[0]) > 2 and re.search("[aeiou]", words[0]) is not None)


@lru_cache(maxsize=4096)
def find_conversion(source: str, target: str) -> tuple[Fraction, Fraction] | None:
    """Return (scale, offset) that converts `source` to `target`, or None if the units are incompatible.

    Two words that are not units, such as "apples" and "pieces", are interchangeable.
    """
    directions = [set(_DIRECTION.findall(unit.lower())) for unit in (source, target)]
    if all(directions) and directions[0] != directions[1]:
        return None
    with _registry_lock:
        units = [_parse_unit(unit) for unit in (source, target)]
        if units == [None, None]:
            if _are_distinct_classifiers(source, target):
                return None
            exponents = [re.findall(r"\*\*\(-?\d\)|\?", _format_for_pint(unit)) for unit in (source, target)]
            return (Fraction(1), Fraction(0)) if exponents[0] == exponents[1] else None
        if None in units or ("rad" in source) != ("rad" in target):  # pint treats rad/s as Hz
            return None
        try:
            zero, one, two = (_get_registry().Quantity(Fraction(n), units[0]).to(units[1]).magnitude for n in range(3))
        except Exception:  # incompatible dimensions, or a logarithmic scale such as dBm
            return None
    return (Fraction(one - zero), Fraction(zero)) if two - one == one - zero else None


def _are_distinct_classifiers(first: str, second: str) -> bool:
    """Return whether both are Chinese measure words with different meanings. 个 counts any object."""
    if first.isascii() or second.isascii() or first in second or second in first:
        return False
    return "个" not in (first[0], second[0]) or bool({first[0], second[0]} & set("倍折成"))


def _parse_unit(unit: str) -> Any:
    """Return the pint unit for `unit`, or None if pint does not know it."""
    registry = _get_registry()  # outside suppress(), so that a broken pint does not make every unit unknown
    first_word = unit.partition(" ")[0]  # the unit of "km east" or "cm long"
    for spelling in (
        _format_for_pint(unit),
        re.sub(r"\W", "_", unit),
        _format_for_pint(first_word) if is_physical(first_word) else "?",
    ):
        with suppress(Exception):  # pint raises many exception types for unknown words
            return registry.parse_units(spelling)
    return None


def _format_for_pint(unit: str) -> str:
    """Rewrite `unit` as a product of names with one single-digit exponent each.

    pint evaluates arithmetic without any bound, so it never receives the operators of the original text.
    """
    unit = re.sub(r"\\mu\s*", "u", unit).replace(r"\cdot", " ").rstrip(".")
    unit = re.sub(
        r"\b(square|sq|cubic)\.? (\w+)|(平方|立方)(\w+)",
        lambda match: f"{match[2] or match[4]} {_POWERS[match[1] or match[3]]}",
        unit,
    )
    factors: list[tuple[str, int]] = []
    group_signs, sign = [1], 1
    for name, exponent, operator in _UNIT_TOKEN.findall(re.sub("squared|cubed", lambda match: _POWERS[match[0]], unit)):
        if operator == "/" or name in ("per", "每"):
            sign = -1
            continue
        if operator == "(":
            group_signs.append(group_signs[-1] * sign)
        elif operator == ")" and len(group_signs) > 1:
            group_signs.pop()
        elif name:
            factors.append((_SYNONYMS.get(name, name), group_signs[-1] * sign * int(exponent or 1)))
        else:
            return "?"  # an exponent without a name is not a unit
        sign = 1
    return "*".join(name if exponent == 1 else f"{name}**({exponent})" for name, exponent in factors)


@cache
def _get_registry() -> Any:
    """Return the pint registry. Building it takes half a second, so it is deferred until two units differ."""
    from pint import UnitRegistry

    registry: Any = UnitRegistry(non_int_type=Fraction)
    registry.define("dollar = [money]")
    registry.define("cent = dollar / 100")
    registry.define("yuan = [renminbi]")
    registry.define("jiao = yuan / 10")
    return registry
