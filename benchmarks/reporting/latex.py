"""Escaping of any text for pdfLaTeX without extra packages, which rejects most characters outside ASCII."""

import unicodedata

_GREEK_COMMANDS = (
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi - pi rho varsigma sigma tau upsilon "
    "varphi chi psi omega"
)
_MATH_SYMBOLS = {
    **{chr(ord("α") + index): rf"\{name}" for index, name in enumerate(_GREEK_COMMANDS.split()) if name != "-"},  # noqa: RUF001
    **{
        letter: rf"\{name}"
        for letter, name in zip("ΓΔΘΛΞΠΣ", ("Gamma", "Delta", "Theta", "Lambda", "Xi", "Pi", "Sigma"), strict=True)
    },
    **{"Φ": r"\Phi", "Ψ": r"\Psi", "Ω": r"\Omega", "µ": r"\mu", "ϵ": r"\epsilon", "ϕ": r"\phi", "°": r"^\circ"},
    **{"≤": r"\leq", "≥": r"\geq", "≠": r"\neq", "≈": r"\approx", "±": r"\pm", "×": r"\times", "·": r"\cdot"},
    **{"→": r"\rightarrow", "←": r"\leftarrow", "∞": r"\infty", "∈": r"\in", "√": r"\surd", "−": "-"},
    **{character: character for character in "<>|"},
    **{character: f"^{digit}" for digit, character in enumerate("⁰¹²³⁴⁵⁶⁷⁸⁹")},
    **{character: f"_{digit}" for digit, character in enumerate("₀₁₂₃₄₅₆₇₈₉")},
}
_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "[": "{[}", "*": "{*}"},
    **{character: f"${command}$" for character, command in _MATH_SYMBOLS.items()},
}
_SUPPORTED_CHARACTERS = "ßæÆœŒøØłŁ–—…‘’“”§"  # noqa: RUF001 (LaTeX's default encoding has them)
_ACCENT_COMMANDS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)


def escape_latex(text: str) -> str:
    """Return `text` on one line as LaTeX. A character that LaTeX's fonts lack becomes its code point, as in U+4E2D."""
    return "".join(map(_escape_character, unicodedata.normalize("NFC", " ".join(text.split()))))


def _escape_character(character: str) -> str:
    if character in _ESCAPES:
        return _ESCAPES[character]
    if (character.isascii() and character.isprintable()) or character in _SUPPORTED_CHARACTERS:
        return character
    letter, *accents = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(accents) == 1 and accents[0] in _ACCENT_COMMANDS:
        return f"\\{_ACCENT_COMMANDS[accents[0]]}{{{letter}}}"
    return f"(U+{ord(character):04X})"
