"""Two real ranks, with gloo on loopback, against one process."""

import json
import time
from signal import SIGKILL, SIGSEGV, SIGTERM

import helpers
import pytest
import torch
import transformers as hf
from helpers import flags, metrics
from processes import finish, launch, torchrun
from tiny import weights

from video_opd import train
from video_opd.distributed import world
from video_opd.objectives.presets import PRESETS
from video_opd.training import trainer as loop

SHARDED = {"shard_student": True, "shard_teacher": True}


@pytest.fixture(scope="module")
def basics(demo):
    """Three videos with unequal numbers of queries, and a fourth that cannot be read."""
    (demo.folder / "unreadable.mp4").write_text("not a video")
    rows = [
        *helpers.read_rows(demo.train)[3:10],
        {"video": "unreadable.mp4", "query": "x", "start": 1, "end": 2},
    ]
    data = helpers.write_rows(demo.folder / "uneven.jsonl", rows)
    return {
        "student": demo.student,
        "teacher": demo.teacher,
        "data": data,
        "steps": 2,
        "batch_size": 3,
        "device": "cpu",
    }


def assert_alike(two, one, rel=1e-3):
    for name in ("loss", "grad_norm", "reward", "val_miou", "val_kl"):
        ours, theirs = ([value or 0 for value in metrics(run, name)] for run in (two, one))
        assert ours == pytest.approx(theirs, rel=rel, abs=1e-5)
    for name in (
        "step",
        "videos",
        "answers",
        "trained",
        "answer_tokens",
        "student_passes",
        "teacher_passes",
    ):
        assert metrics(two, name) == metrics(one, name)
    # AdamW turns a gradient's rounding error into a whole step where the gradient is near zero.
    ours, theirs = weights(two / "model"), weights(one / "model")
    assert ours.keys() == theirs.keys()
    assert max((ours[name] - theirs[name]).abs().float().mean() for name in ours) < rel / 100


@pytest.mark.parametrize("method", PRESETS)
def test_two_ranks_train_as_one(method, basics, tmp_path):
    settings = basics | {"method": method, "reference_kl": 0.1}
    train(**settings, out=tmp_path / "one")
    for name, how in {"replicated": {}, "sharded": SHARDED}.items():
        done = finish("train", *flags(**settings, **how, out=tmp_path / name), "--json", ranks=2)
        assert list(json.loads(done.out)["bad_videos"]) == ["unreadable.mp4"]
        assert_alike(tmp_path / name, tmp_path / "one")


@pytest.mark.parametrize(
    "more",
    [
        {"lora_rank": 4, "activation_checkpointing": True},
        {"engine": "plain", "activation_checkpointing": True},
        {"dtype": "bfloat16", "steps": 1},
    ],
    ids=str,
)
def test_shards_of_every_kind(more, basics, tmp_path):
    train(**basics | more, out=tmp_path / "one")
    finish("train", *flags(**basics | more, **SHARDED, out=tmp_path / "two"), ranks=2)
    assert_alike(tmp_path / "two", tmp_path / "one", 0.02 if "dtype" in more else 1e-3)
    network, report = hf.AutoModelForImageTextToText.from_pretrained(
        tmp_path / "two" / "model", output_loading_info=True
    )
    assert not report["missing_keys"] and network.config.architectures == [
        "Qwen3VLForConditionalGeneration"
    ]
    assert network.dtype == (torch.bfloat16 if "dtype" in more else torch.float32)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("how", [{}, SHARDED], ids=["replicated", "sharded"])
def test_two_cuda_ranks_train_as_one(how, basics, tmp_path):
    settings = basics | {"device": "cuda", "dtype": "float32"}
    train(**settings, out=tmp_path / "one")
    finish("train", *flags(**settings, **how, out=tmp_path / "two"), ranks=2)
    assert_alike(tmp_path / "two", tmp_path / "one", 0.02)


def test_sharded_experts_of_another_family_size(basics, random_model, demo, tmp_path):
    rows = [
        row | {"source": "ab"[index % 3 % 2]}
        for index, row in enumerate(helpers.read_rows(basics["data"]))
    ]
    settings = basics | {
        "student": random_model("smolvlm"),
        "teacher": random_model("smolvlm", 1),
        "max_new_tokens": 3,
    }
    settings |= {
        "experts": f"b={random_model('smolvlm', 2)}",
        "data": helpers.write_rows(tmp_path / "a.jsonl", rows),
    }
    settings |= {"videos": demo.folder, "max_frames": 2, "prompt": "{query}"}
    train(**settings, out=tmp_path / "one")
    finish("train", *flags(**settings, **SHARDED, out=tmp_path / "two"), ranks=2)
    assert_alike(tmp_path / "two", tmp_path / "one")


@pytest.mark.parametrize("how", [{}, SHARDED], ids=["replicated", "sharded"])
def test_a_rank_whose_rollouts_are_all_skipped(how, basics, demo, tmp_path):
    rows = helpers.read_rows(demo.train)
    data = helpers.write_rows(
        tmp_path / "a.jsonl",
        [*rows[:4], rows[4] | {"start": 50, "end": 60}, *helpers.read_rows(basics["data"])[-1:]],
    )
    # The teacher answers rightly, so it plays the student.
    settings = basics | {
        "student": demo.teacher,
        "teacher": demo.student,
        "data": data,
        "videos": demo.folder,
    }
    settings |= {"coupling": True, "temperature": 0.3, "steps": 2, "learning_rate": 1e-5}
    train(**settings, out=tmp_path / "one")
    finish("train", *flags(**settings, **how, out=tmp_path / "two"), ranks=2)
    assert (metrics(tmp_path / "two", "answers"), metrics(tmp_path / "two", "trained")) == (
        [5, 5],
        [1, 1],
    )
    assert_alike(tmp_path / "two", tmp_path / "one")


@pytest.mark.parametrize("how", [{}, {"shard_teacher": True}], ids=["replicated", "sharded"])
def test_two_ranks_select_as_one(how, demo, cli, tmp_path):
    pool = flags(student=demo.student, teacher=demo.teacher, data=demo.train, count=2, device="cpu")
    one = json.loads(cli("select", *pool, "--json", "--out", tmp_path / "one" / "x").out)
    two = json.loads(
        finish(
            "select", *pool, *flags(**how), "--json", "--out", tmp_path / "two" / "x", ranks=2
        ).out
    )
    assert one["dropped"] == two["dropped"] and one["dropped"]["skipped"]
    assert (tmp_path / "one" / "x").read_text() == (tmp_path / "two" / "x").read_text()


def test_torchrun_evaluates_as_one_process(basics, cli, tmp_path):
    job = [
        "eval",
        *flags(model=basics["student"], data=basics["data"], device="cpu"),
        "--json",
        "--out",
    ]
    code, out = torchrun(*job, tmp_path / "two")
    assert (code, json.loads(out)) == (0, json.loads(cli(*job, tmp_path / "one").out))
    assert (
        len({(tmp_path / name / "predictions.jsonl").read_text() for name in ("one", "two")}) == 1
    )


def test_a_run_goes_on_with_other_numbers_of_ranks(basics, demo, tmp_path):
    settings = basics | {
        "steps": 6,
        "select": 4,
        "rounds": 2,
        "val_data": demo.one,
        "val_every": 3,
        "save_every": 1,
    }
    train(**settings, out=tmp_path / "one" / "run")
    job = ["train", *flags(**settings, out=tmp_path / "many" / "run")]
    assert launch(*job, fault=("training.loop.train_step", 2, SIGKILL)).codes == [-9]
    stopped = launch(
        *job, *flags(**SHARDED), ranks=2, fault=("training.loop.train_step", 2, SIGKILL)
    )
    assert (
        stopped.codes == [2, -9]
        and "after step 1" in stopped.err
        and "Another rank has ended" in stopped.err
    )
    stopped = launch(
        *job, *flags(**SHARDED), ranks=3, fault=("training.optimizer.Optimizer.step", 1, SIGTERM)
    )
    assert stopped.codes == [143] * 3 and "after step 2" in stopped.err
    assert "after step 3" in finish(*job, ranks=2).err
    assert_alike(tmp_path / "many" / "run", tmp_path / "one" / "run")


def test_one_ranks_error_ends_all_with_its_message(basics, tmp_path):
    fault = ("training.loop.learn", 1, torch.OutOfMemoryError())
    failed = launch("train", *flags(**basics, **SHARDED, out=tmp_path), ranks=2, fault=fault)
    assert (
        failed.codes == [2, 2]
        and failed.err.count("Lower --video-tokens") == 1
        and "Traceback" not in failed.err
    )


def test_work_is_shared_by_cost(monkeypatch):
    monkeypatch.setattr(world, "size", lambda: 2)
    shares = []
    for rank in (0, 1):
        monkeypatch.setattr(world, "rank", lambda rank=rank: rank)
        shares.append(world.share([1, 2, 9, 3, 3], lambda cost: cost))
    assert shares == [[9], [3, 3, 2, 1]]


def test_bad_videos_that_fall_to_one_rank_do_not_stop_the_run(demo, tmp_path):
    good = [
        row | {"video": str(demo.folder / row["video"])}
        for row in helpers.read_rows(demo.train)[::4]
    ]
    rows = [row | {"clip_start": 0, "clip_end": 8 - cut} for cut in range(4) for row in good]
    for index in range(23):
        (tmp_path / f"{index}.mp4").write_text("not a video")
        rows.insert(1 + 2 * index, rows[0] | {"video": f"{index}.mp4"})
    job = flags(
        student=demo.student,
        method="sft",
        data=helpers.write_rows(tmp_path / "a.jsonl", rows),
        batch_size=47,
    )
    summary = json.loads(finish("train", *job, "--out", tmp_path / "run", "--json", ranks=3).out)
    assert len(summary["bad_videos"]) == 23


@pytest.mark.parametrize(
    ("function", "what", "codes", "told"),
    [
        ("training.loop.learn", KeyError("a bug"), [1, 1], "Rank 1 failed with KeyError: 'a bug'"),
        (
            "training.optimizer.sum_gradients",
            ValueError("in an exchange"),
            [1, 1],
            "Rank 1 failed with ValueError",
        ),
        ("inference.model_set.decode", SIGSEGV, [2, -SIGSEGV], "Segmentation fault"),
    ],
    ids=["a bug", "a bug in a collective", "a decoder's crash"],
)
def test_any_failure_ends_a_rank_that_would_go_on_for_hours(
    function, what, codes, told, basics, tmp_path, monkeypatch
):
    learn = loop.learn

    def endless(*given):
        if world.rank() == 0 and "gradient" not in function:
            time.sleep(7200)
        return learn(*given)

    monkeypatch.setattr(loop, "learn", endless)
    failed = launch("train", *flags(**basics, out=tmp_path), ranks=2, fault=(function, 1, what))
    assert failed.codes == codes and told in failed.err and "Error on rank 0" in failed.err
