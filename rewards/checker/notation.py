"""Alias tables that map the LaTeX, plain text and Unicode spellings of each symbol to one canonical name."""


def _parse_alias_table(table: str) -> dict[str, str]:
    """Return {spelling: canonical name}. Each `|`-separated entry is a canonical name followed by its aliases."""
    entries = (entry.split() for line in table.splitlines() for entry in line.split(" | "))
    return {spelling: entry[0] for entry in entries for spelling in entry}


GREEK = _parse_alias_table("""
alpha α | beta β | gamma γ | delta δ | epsilon varepsilon ε | zeta ζ | eta η | theta θ | vartheta | iota ι | kappa κ
lambda λ | mu μ | nu ν | xi ξ | pi π uppi | rho ρ | varrho | sigma σ | varsigma | tau τ | upsilon υ | phi | varphi φ
chi χ | psi ψ | omega ω | Gamma Γ varGamma | Delta Δ varDelta ∆ | Theta Θ | Lambda Λ | Xi Ξ | Pi Π | Sigma Σ
Upsilon Υ | Phi Φ varPhi | Psi Ψ | Omega Ω varOmega | ell | hbar ħ | partial ∂ | j jmath | i imath | aleph
infty ∞ infinity Infinity oo infinite | emptyset varnothing ∅ | dots ldots cdots dotsc vdots ddots | top ⊤ intercal
dagger † | perp ⊥ bot | angle ∠ | triangle △ | forall ∀ | exists ∃ | neg lnot ¬ | square Box □
""")
FUNCTIONS = _parse_alias_table("""
sin | cos | tan tg | cot ctg | sec | csc cosec | sinh | cosh | tanh | coth | asin arcsin | acos arccos
atan arctan arctg | acot arccot arcctg | exp | ln | log | lg | sqrt √ | cbrt ∛ | abs | floor | ceil | gcd | lcm | det
tr Tr trace | Re | Im | diag Diag | vect | rank | sgn sign | dim | ker | arg | erf | erfc | sinc | Pr | Var
Cov | factorial | nabla ∇
""")
BIG_OPERATORS = _parse_alias_table("""
sum ∑ | prod ∏ | int ∫ | iint | oint | lim | max | min | sup | inf | argmax | argmin | bigcup | bigcap
""")
RELATIONS = _parse_alias_table("""
= == := triangleq coloneqq equiv ≡ | < lt textless | > gt textgreater | ≤ <= le leq leqslant leqq ⩽ ≦
≥ >= ge geq geqslant geqq ⩾ ≧ | ≠ ne neq | ≈ approx simeq ≃ | ∈ in | ∉ notin | ⊂ subset | ⊆ subseteq | sim ∼
→ to rightarrow longrightarrow mapsto | ← leftarrow gets | ⇒ Rightarrow implies | ⇔ iff Leftrightarrow | ∝ propto
≪ ll | ≫ gg | succeq | preceq | succ | prec | ≅ cong | ∥ parallel
""")
PRODUCTS = _parse_alias_table(
    "⊗ otimes | ⊙ odot | ⊕ oplus | ∘ circ | diamond | star | ∧ wedge land | ∨ vee lor | mod bmod | pmod"
)
PUNCTUATION = _parse_alias_table(r"""
+ | - − – — ‐ | * · ⋅ ∗ ∙ cdot ast | × times | / ⁄ ∕ | ÷ div | ± pm | ∓ mp | ^ ** | _ | ! | ' prime ′ ’ | % | °
, 、 | ; | : colon ∶ | ( | ) | [ lbrack | ] rbrack | { | } | \{ lbrace | \} rbrace | & | \\ | ∪ cup cupdot sqcup | ∩ cap
∖ setminus backslash | ⌊ lfloor | ⌋ rfloor | ⌈ lceil | ⌉ rceil | ⟨ langle | ⟩ rangle | ‖ \| Vert lVert rVert | mid ∣
frac dfrac tfrac cfrac nicefrac | binom dbinom tbinom | choose | over | or 或 或者 | and 和 且 与 及
""") | dict.fromkeys(("|", "vert", "lvert", "rvert"), "|")
ACCENTS = _parse_alias_table("""
hat widehat | tilde widetilde | bar overline | vec overrightarrow | dot | ddot | check | breve | underline
mathcal cal | mathbb | mathfrak | mathscr
""")
BOLD_FONTS = frozenset({"mathbf", "boldsymbol", "bm", "pmb", "bf", "mathbfit"})
NON_BOLD_FONTS = frozenset(
    _parse_alias_table("""
text textrm textbf textit textnormal textsf texttt mbox hbox emph mathrm mathit mathsf mathtt operatorname rm it
substack boxed fbox mathop
""")
)
SPACING = frozenset(
    _parse_alias_table("""
left right middle big Big bigg Bigg bigl bigr Bigl Bigr biggl biggr Biggl Biggr displaystyle textstyle scriptstyle
limits nolimits large Large LARGE huge Huge small quad qquad space enspace thinspace
""")
)
NUMBER_WORDS = {
    word: value
    for value, word in enumerate(
        _parse_alias_table("""
zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen
eighteen nineteen
""")
    )
} | {
    word: 20 + 10 * i
    for i, word in enumerate(_parse_alias_table("twenty thirty forty fifty sixty seventy eighty ninety"))
}
MAGNITUDES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}  # as powers of ten
MAGNITUDES |= {"千": 3, "万": 4, "亿": 8}

NAMES = GREEK | FUNCTIONS | BIG_OPERATORS | RELATIONS | PRODUCTS | PUNCTUATION | ACCENTS
# Without a backslash, these names would be confused with products of letters or with English words.
_COMMAND_ONLY_NAMES = {
    "tg",
    "xi",
    "nu",
    "mu",
    "top",
    "bot",
    "neg",
    "dots",
    "square",
    "Box",
    "angle",
    "triangle",
    "exists",
}
_COMMAND_ONLY_NAMES |= {"sign", "rank", "trace", "partial", "Re", "Im", "Pr", "Pi", "Xi", "factorial"}
# Names that are also recognized without a backslash.
BARE_NAMES = {*GREEK, *FUNCTIONS, "max", "min", "mod", "or", "and", "binom"} - _COMMAND_ONLY_NAMES
