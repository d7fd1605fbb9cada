"""Telling where an answer says that the event does not occur, and which spans it says that of."""

import re
from bisect import bisect_left

from video_opd.grounding.mentions import Mention, text_before

_DENIAL = re.compile(
    # "does not occur", "cannot be found" or "isn't clearly visible"
    r"(?:\bnot|n't|\bnever|\bcannot|\bunable to) (?:[a-z]{1,12}ly |be |been |seem to |appear to )?"
    r"(?:occur|happen|appear|take place|exist|present|found|find|locate|identif|contain"
    r"|shown?\b|seen?\b|visible|depict|observ|detect|in (?:the|this) (?:video|clip))"
    r"|\bnever (?:occurs|happens|appears|takes place)|\b(?:is|was) absent"
    # "there is no dog in the video", but not "the man who does not smile is in the video"
    r"|(?:\bthere (?:is|are) no|(?<!who )(?<!that )\b(?:does|do|did)(?: not|n't))"
    r" [a-z ]{1,60} in (?:the|this) video"
    # "no such event" or "no sign"
    r"|\bno (?:such|matching|relevant|corresponding) "
    r"|\bno (?:event|moment|segment|span|sign|evidence|instance)s?\b"
    # The Chinese for "did not happen", "did not appear" and "was not found".
    r"|没有(?:发生|出现)|未(?:发生|出现|找到)"
)

# A denial reaches to the end of its sentence, or to a word such as "but" that turns the sentence.
_CLAUSE_END = re.compile(r"[.!?](?: |$)|[;\n]|,? (?:but|however|instead)\b")

# What limits a denial to a part of the video, as in "it does not happen again".
_QUALIFIER = re.compile(
    r"\d|\b(?:until|before|after|again|else|elsewhere|other|outside|first|clearly|beginning)\b"
)

# The subject of "the event does not occur", which ends where the denial begins.
_EVENT_AS_SUBJECT = re.compile(r"\b(?:event|action) [a-z ]{0,16}$")

# What leads from a span to its denial, as the ", it does " of "from 0 to 9 s, it does not occur".
_LINK_TO_DENIAL = re.compile(r",? (?:it|(?:the|this) event|there)[a-z ]{0,8}")

# What ends a denial before a span: "he does not appear until 3 - 8 s" does give a span.
_DENIAL_LIFTED = re.compile(r"\buntil |event (?:happens|occurs)")


def without_denials(text: str) -> str:
    """Return the text without its phrases such as "not visible"."""
    return _DENIAL.sub("", text)


class Denials:
    """The places where one normalised answer denies something."""

    def __init__(self, text: str) -> None:
        self._text = text

        self._clause_ends = [match.end() for match in _CLAUSE_END.finditer(text)]
        self._clause_ends.append(len(text) + 1)

        # Where the last denial of each clause begins, by the clause's number.
        self._denial_indices: dict[int, int] = {}
        for denial in _DENIAL.finditer(text):
            clause = bisect_left(self._clause_ends, denial.end())
            self._denial_indices[clause] = denial.start()

    def __bool__(self) -> bool:
        return bool(self._denial_indices)

    def denies_event(self, first_mention: Mention) -> bool:
        """Return whether the answer denies the event outright, whatever spans it mentions.

        "It does not occur. From 0 to 9 s, a man cooks." only describes the video.
        """
        for clause, denial_index in self._denial_indices.items():
            clause_end = self._clause_ends[clause]

            # "I cannot identify the person, but..." denies something other than the event.
            comes_first = clause_end <= first_mention.start_index
            is_concession = self._text.endswith("but", 0, clause_end)
            before_denial = text_before(self._text, denial_index)
            names_event = _EVENT_AS_SUBJECT.search(before_denial)
            is_about_event = (comes_first and not is_concession) or names_event

            if is_about_event and not _QUALIFIER.search(self._text, denial_index, clause_end):
                return True
        return False

    def denies_mention(self, mention: Mention) -> bool:
        """Return whether a span's own clause denies it, as in "It is not seen in 0 - 9 s"."""
        clause = bisect_left(self._clause_ends, mention.start_index + 1)
        denial_index = self._denial_indices.get(clause)
        if denial_index is None:
            return False

        if denial_index > mention.start_index:
            # "At 3 - 8 s, when his face is not visible" has no such link, and denies nothing.
            return bool(_LINK_TO_DENIAL.fullmatch(self._text, mention.end_index, denial_index))

        distance = mention.start_index - denial_index
        before_mention = text_before(self._text, mention.start_index)
        since_denial = before_mention[-distance:]
        return not _DENIAL_LIFTED.search(since_denial)
