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

# After a request, and before words that ask for its time: `Locate 'a van parks' in the video`.
_IN_REQUEST = re.compile(
    r"\b(?:does|did|do|is|when|where|see|find|locate|locali[sz]e|identify|pinpoint|detect|ground"
    r"|matche?s?|(?:times?|timestamps|boundaries|frames|segments?|moments?) (?:of|for)) "
    + _QUOTED
    + r"(?= (?:happen|occur|take place|appear|(?:in|within) th(?:e|is) video)| ?[.?!,\n]|\s*$)",
    re.IGNORECASE,
)

# A sentence that says what form the answer should have: "Give a JSON list of start and end pairs."
_ANSWER_INSTRUCTION = re.compile(
    r"(?<=[.?!])\s{1,9}(?:please )?"
    r"(?:give|return|output|answer|respond|reply|provide|report|format|use|list|write)\b"
    r"[^.?!]{0,200}?\b(?:json|timestamps?|start and end|(?:in|use) seconds|time (?:spans?|ranges?))"
    r"\b.*",
    re.IGNORECASE | re.DOTALL,
)

# Words with which a text speaks to a model about a video, and does not describe an event.
_SIGN_OF_PROMPT = re.compile(
    r"<video>|\b(?:start(?:ing)? and end(?:ing)? time|textual query|temporal boundaries)"
    r"""|['"”] (?:happens?|occurs?|takes? place|(?:appears? )?(?:with)?in th(?:e|is) video)\b""",
    re.IGNORECASE,
)

# A prompt has at least one of these, so the patterns above are spared on nearly every query.
_PROMPT_PUNCTUATION = re.compile(r"""[<:"“]|(?<!\w)'|[.?!]\s""")

# The surest comes first. In each, the query is the last group that matched.
_PATTERNS = (_IN_DEFAULT_PROMPT, _AFTER_KEYWORD, _AFTER_QUESTION, _IN_SHORT_REQUEST, _IN_REQUEST)


def without_prompt(text: str) -> str:
    """Return the query in a cell that plainly holds a model's prompt, and any other cell whole."""
    if not _PROMPT_PUNCTUATION.search(text):
        return text

    request = _ANSWER_INSTRUCTION.sub("", text)
    if request == text and not _SIGN_OF_PROMPT.search(text):
        return text
    return " ".join(extract_query(request).split()) or text


def extract_query(turn: str) -> str:
    """Return the query in a user's turn, or the whole turn if no pattern finds one."""
    turn = _MEDIA_PLACEHOLDER.sub(" ", turn)
    for pattern in _PATTERNS:
        match = pattern.search(turn)
        if match:
            return match[match.lastindex or 0]

    # Other words in quotes may be only a part of the query, as in `When does he say "hello"?`
    return turn
