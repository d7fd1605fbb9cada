"""A user's turn wraps its query in someone's prompt, from which these patterns recover it.

Every repetition in them is bounded, so that a huge turn cannot make them backtrack for long.
"""

import re

_MEDIA_PLACEHOLDER = re.compile("<video>|<image>")

# Text in double, curly or single quotes. A single quote before a letter is an apostrophe.
_QUOTED = r"""(?:"([^"]{1,2000})"|“([^”]{1,2000})”|'(.{1,2000}?)'(?!\w))"""

# Our default prompt.
_IN_DEFAULT_PROMPT = re.compile(
    r"described by the sentence '(.{0,10000})', determining its", re.DOTALL
)

# After a word that announces it: `the event "a door opens" in the video`, or `Query: a door opens`.
_AFTER_KEYWORD = re.compile(
    r"(?:sentence|event|query|description|activity)\b[:\s]{0,3}"
    # A text in quotes, which another word or the end of the turn follows.
    r"""(['"“])(.{1,2000}?)(?:\1|”)(?=[,.?]?(?:\s+[a-zA-Z]{2}|\s*$))"""
    # No closing quote may come later: in `'the kids' toys fall'`, the second is an apostrophe.
    r"(?![^']{0,2000}[\w.]'(?!\w))"
    # Or the rest of the line after a colon.
    r"|\b(?:query|event|sentence|description):[ ]{0,3}([^\n]{1,2000})",
    re.IGNORECASE | re.DOTALL,
)

# In quotes that end a sentence, after a question about time: `When does this happen: "..."?`
_AFTER_QUESTION = re.compile(
    r"\b(?:when|find|locate|moment|segment|happens?|occurs?)\b[^.?!:\"\n]{0,200}:\s{0,3}"
    + _QUOTED
    + r"(?= *(?:[.?!\n]|$))",
    re.IGNORECASE,
)

# In a short request, such as a later turn: `And "..."?`, or `When does "..." happen?`
_IN_SHORT_REQUEST = re.compile(
    r"^\s*(?:and|what about|how about|find|locate|when (?:does|did|is)) "
    + _QUOTED
    + r"(?: happen| occur| in the video){0,2}(?:[.?]|\s*$)",
    re.IGNORECASE,
)

# The surest comes first. In each, the query is the last group that matched.
_PATTERNS = (_IN_DEFAULT_PROMPT, _AFTER_KEYWORD, _AFTER_QUESTION, _IN_SHORT_REQUEST)


def extract_query(turn: str) -> str:
    """Return the query in a user's turn, or the whole turn if no pattern finds one."""
    turn = _MEDIA_PLACEHOLDER.sub(" ", turn)
    for pattern in _PATTERNS:
        match = pattern.search(turn)
        if match:
            return match[match.lastindex or 0]

    # Other words in quotes may be only a part of the query, as in `When does he say "hello"?`
    return turn
