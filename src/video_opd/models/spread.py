"""Going through videos, each on one rank, with the results in order on all."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import TypeVar

from video_opd import ranks
from video_opd.data.loading import BadVideos, Group, load_ahead
from video_opd.data.samples import digest
from video_opd.data.video import open_footage
from video_opd.errors import UserError, VideoError
from video_opd.models.devices import memory_advice
from video_opd.models.prompter import Prompter
from video_opd.progress import progress

Loaded = TypeVar("Loaded")
Result = TypeVar("Result")

_BRANCH_TOKENS = 60
_VIDEOS_A_TURN = 4  # for each rank, between two exchanges of results; more would lose more in a kill


def each_video(
    title: str,
    groups: Sequence[Group],
    load: Callable[[Group], Loaded],
    work: Callable[[Group, Loaded], Result],
    prompter: Prompter,
    workers: int,
    bad: BadVideos,
) -> Generator[tuple[Group, Result | VideoError]]:
    """`prompter` is for judging what a video will cost."""
    width = _VIDEOS_A_TURN * ranks.size() if ranks.size() > 1 else 1
    turns = [range(len(groups))[at : at + width] for at in range(0, len(groups), width)]
    cost = costs(groups, prompter)
    shares = [ranks.share(turn, lambda index: cost(groups[index])) for turn in turns]
    videos = load_ahead((groups[index] for share in shares for index in share), load, workers, bad)
    with closing(videos), progress(title, len(groups)) as advance:
        for turn, share in zip(turns, shares, strict=True):
            mine: dict[int, Result | VideoError] = {}
            for index, (group, video) in zip(share, videos, strict=False):
                with memory_advice(group[0].video):
                    mine[index] = video if isinstance(video, VideoError) else work(group, video)
            results = {index: result for theirs in ranks.gather(mine) for index, result in theirs.items()}
            judge_together(bad)
            for index in turn:
                advance("")
                yield groups[index], results[index]


def judge_together(bad: BadVideos) -> None:
    """A rank's own videos are no fair sample: bad ones cost nothing, so the idlest gets them all."""
    news = [item for theirs in ranks.gather(bad.news) for item in theirs]
    for sample, error in news:
        bad.record(sample, error)
    bad.news.clear()
    if any(error for _, error in news):
        bad.stop_if_most_are_bad()


def costs(groups: Sequence[Group], prompter: Prompter) -> Callable[[Group], int]:
    """The tokens of each of these groups, the same on all ranks. One rank alone has no need to look."""
    if ranks.size() == 1:
        return len
    found = [group[0] for group in groups if group[0].path]
    if len(set(ranks.gather(digest(found)))) > 1:
        raise UserError("The ranks find different videos or samples. Every node needs the same files.")
    mine = [video_tokens(group, prompter) for group in groups[ranks.rank() :: ranks.size()]]
    parts = enumerate(ranks.gather(mine))
    tokens = {id(g): n for rank, its in parts for g, n in zip(groups[rank :: ranks.size()], its, strict=True)}
    return lambda group: tokens[id(group)] + _BRANCH_TOKENS * len(group)


def video_tokens(group: Group, prompter: Prompter) -> int:
    """Without decoding it. 0 for a video that cannot be opened."""
    if group[0].path is None:
        return 0
    try:
        with closing(open_footage(group[0].footage)) as source:
            return prompter.geometry.tokens(prompter.plan(source.duration, source.size))
    except VideoError:
        return 0
