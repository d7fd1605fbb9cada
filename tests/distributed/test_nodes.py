"""Two nodes, each with its own copies and caches, act as one process, or say why they cannot.

A node is a folder here, and the nodes connect over the loopback interface.
"""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from signal import SIGKILL, SIGTERM

import helpers
import pytest
import torch.distributed as dist
from helpers import flags, metrics
from processes import finish, launch, torchrun_on_nodes
from stand_in import StandIn

from video_opd import train
from video_opd.backends.vllm import VllmBackend
from video_opd.distributed import connection, world
from video_opd.distributed import nodes as nodes_module

# Each node has its videos under another path, and `shared` is the one folder that both see.
DATA = ["--data", "train.jsonl", "--videos", "{node}"]
TRAIN = ["train", "--student", "student", "--teacher", "teacher", *DATA, "--batch-size", 3]
COMMANDS = {
    "train": [*TRAIN, "--steps", 1],
    "select": ["select", "--student", "student", "--teacher", "teacher", *DATA, "--count", 2],
    "eval": ["eval", "--model", "student", *DATA],
    "ground": ["ground", "videos", "the red square", "--model", "student"],
    "label": ["label", "--model", "student", *DATA],
}
OUT = ["--out", "shared/out.jsonl"]  # which is a folder for train and eval


def demo_rows(demo):
    """Return two queries on each of three videos."""
    return helpers.read_rows(demo.train)[:12:2]


@pytest.fixture
def nodes(demo, tmp_path):
    """Return the folders of two nodes."""
    (tmp_path / "shared").mkdir()
    rows = demo_rows(demo)

    folders = [tmp_path / "first", tmp_path / "second"]
    for folder in folders:
        (folder / "videos").mkdir(parents=True)
        for row in rows:
            shutil.copyfile(demo.folder / row["video"], folder / row["video"])
        shutil.copytree(demo.student, folder / "student", copy_function=shutil.copyfile)
        shutil.copytree(demo.teacher, folder / "teacher", copy_function=shutil.copyfile)
        helpers.write_rows(folder / "train.jsonl", rows)
        (folder / "shared").symlink_to(tmp_path / "shared")
    return folders


# The results


@pytest.fixture(scope="module")
def losses_of_one_process(demo, tmp_path_factory):
    """Return the losses of three steps."""
    out = tmp_path_factory.mktemp("one")
    models = {"student": demo.student, "teacher": demo.teacher, "device": "cpu"}
    data = helpers.write_rows(tmp_path_factory.mktemp("data") / "train.jsonl", demo_rows(demo))
    train(**models, data=data, videos=demo.folder, batch_size=3, steps=3, out=out)
    return pytest.approx(metrics(out, "loss"), rel=1e-3)


def test_two_torchrun_agents_give_the_losses_of_one_process(nodes, losses_of_one_process, tmp_path):
    settings = flags(steps=3, feature_cache="{node}/features", out="shared/run")

    err = torchrun_on_nodes(*TRAIN, *settings, nodes=nodes)

    assert "2 ranks on cpu" in err
    assert metrics(tmp_path / "shared" / "run", "loss") == losses_of_one_process


def test_a_run_survives_a_node_that_is_killed_in_a_collective(
    nodes, losses_of_one_process, tmp_path
):
    command = [*TRAIN, *flags(steps=3, save_every=1, shard_student=True, out="shared/run")]

    killed = launch(*command, nodes=nodes, fault=("training.optimizer.sum_gradients", 2, SIGKILL))
    assert killed.codes == [2, -SIGKILL]
    assert "Another rank has ended" in killed.err
    assert "Traceback" not in killed.err

    # torchrun may give the first rank to the other node this time.
    resumed = finish(*command, nodes=nodes[::-1])
    assert "after step 1" in resumed.err
    assert metrics(tmp_path / "shared" / "run", "loss") == losses_of_one_process


def test_a_signal_to_a_node_that_has_no_video_stops_and_saves_the_run(nodes, tmp_path):
    command = [*TRAIN, *flags(steps=3, batch_size=1, out="shared/run")]

    stopped = launch(*command, nodes=nodes, fault=("training.optimizer.Optimizer.step", 1, SIGTERM))

    assert stopped.codes == [128 + SIGTERM] * 2
    assert (tmp_path / "shared" / "run" / "checkpoints" / "step-1").is_dir()


@pytest.mark.parametrize(
    ("command", "file"),
    [("select", "."), ("eval", "predictions.jsonl"), ("ground", "."), ("label", ".")],
    ids=["select", "eval", "ground", "label"],
)
def test_two_nodes_write_what_the_first_would_alone(command, file, nodes, tmp_path):
    finish(*COMMANDS[command], "--out", "alone/out.jsonl", nodes=nodes[:1])

    finish(*COMMANDS[command], *OUT, nodes=nodes)

    expected = (nodes[0] / "alone" / "out.jsonl" / file).read_text()
    assert (tmp_path / "shared" / "out.jsonl" / file).read_text() == expected


def test_a_search_survives_a_node_that_is_killed(nodes, footage, tmp_path):
    search = ["ground", footage.videos, "the red square", "--model", footage.model]
    finish(*search, "--out", "alone.jsonl", nodes=nodes[:1])
    kill_in_third_window = ("inference.window_results.WindowLog.save", 3, SIGKILL)
    assert launch(*search, *OUT, nodes=nodes, fault=kill_in_third_window).codes == [2, -SIGKILL]

    finish(*search, *OUT, nodes=nodes[::-1])

    expected = (nodes[0] / "alone.jsonl").read_text()
    assert (tmp_path / "shared" / "out.jsonl").read_text() == expected


# The refusals


def refusal(*arguments, nodes):
    """Return the error with which both nodes end, before they have loaded any weights."""
    failed = launch(*arguments, nodes=nodes)

    assert failed.codes == [2, 2], failed.err
    assert "Loading" not in failed.err
    first_error, second_error = (err.splitlines()[-1] for err in failed.errs)
    assert first_error == second_error
    return first_error


@pytest.mark.parametrize("command", COMMANDS)
def test_a_folder_that_is_not_shared_is_refused(command, nodes, monkeypatch):
    monkeypatch.setattr(nodes_module, "_SECONDS_TO_APPEAR", 0)

    error = refusal(*COMMANDS[command], "--out", "local/out.jsonl", nodes=nodes)

    assert "do not share the folder of --out: rank 1 on" in error


@pytest.mark.parametrize("command", COMMANDS)
def test_a_video_with_other_content_is_refused(command, nodes, demo):
    shutil.copyfile(demo.video, nodes[1] / "videos" / "train-0001.mp4")

    error = refusal(*COMMANDS[command], *OUT, nodes=nodes)

    assert "the content of these videos: 'videos/train-0001.mp4'." in error


@pytest.mark.parametrize(
    ("command", "model"), [*((command, "student") for command in COMMANDS), ("train", "teacher")]
)
def test_a_model_with_other_weights_is_refused(command, model, nodes):
    weights = nodes[1] / model / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"\1\2\3\4")

    assert f"the same copy of {model}." in refusal(*COMMANDS[command], *OUT, nodes=nodes)


@pytest.mark.parametrize("command", COMMANDS)
def test_other_settings_are_refused(command, nodes):
    error = refusal(*COMMANDS[command], *OUT, "--prompt", "{query} {node}", nodes=nodes)

    assert "their settings: 'prompt'." in error


@pytest.mark.parametrize("command", COMMANDS)
def test_a_mistake_before_connecting_ends_the_other_node_too(command, nodes):
    (nodes[1] / "student" / "config.json").unlink()

    error = refusal(*COMMANDS[command], *OUT, nodes=nodes)

    assert "it has no config.json. This comes from rank 1 on" in error


def test_a_settings_file_that_one_node_lacks_ends_the_other_too(nodes):
    (nodes[0] / "run.yaml").write_text("seed: 1")

    assert "run.yaml" in refusal(*COMMANDS["train"], "run.yaml", *OUT, nodes=nodes)


def test_other_rows_are_refused(nodes, demo):
    helpers.write_rows(nodes[1] / "train.jsonl", demo_rows(demo)[:-1])

    error = refusal(*COMMANDS["train"], "--val-share", 0.3, *OUT, nodes=nodes)

    assert "the samples of these videos: 'videos/train-0002.mp4'." in error


def test_a_video_that_one_node_lacks_is_refused(nodes):
    (nodes[1] / "videos" / "train-0001.mp4").unlink()

    error = refusal(*COMMANDS["train"], *OUT, nodes=nodes)

    assert "whether they find these videos: 'videos/train-0001.mp4'." in error


def test_with_two_ranks_on_each_node_every_node_prints_the_error_once(nodes, demo):
    first, second = nodes
    shutil.copyfile(demo.video, second / "videos" / "train-0001.mp4")

    failed = launch(*COMMANDS["eval"], *OUT, nodes=[first, first, second, second])

    assert failed.codes == [2, 2, 2, 2]
    assert [err.count("and rank 2 on") for err in failed.errs] == [1, 0, 1, 0]


def test_another_release_is_refused(nodes, monkeypatch):
    monkeypatch.setattr(world, "library_versions", lambda: {"torch": f"2.{world.rank()}"})

    assert "their versions: 'torch'." in refusal(*COMMANDS["eval"], *OUT, nodes=nodes)


def test_a_served_teacher_that_is_another_model_on_one_node_is_refused(nodes, demo, monkeypatch):
    server = StandIn(demo.teacher, "--no-mm-device-do-normalize")
    monkeypatch.setattr(VllmBackend, "cache_settings", lambda _: {"weights": world.rank()})

    error = refusal(*COMMANDS["train"], "--teacher", server.url, *OUT, nodes=nodes)
    server.stop()

    assert "in the served teacher: 'weights'." in error


def test_another_copy_of_the_run_to_continue_from_is_refused(nodes):
    finish(*COMMANDS["train"], "--out", "earlier", nodes=nodes[:1])
    shutil.copytree(nodes[0] / "earlier", nodes[1] / "earlier")
    helpers.edit_json(nodes[1] / "earlier/checkpoints/step-1/state/progress.json", seconds=1e6)

    failed = launch(*COMMANDS["train"], "--continue-from", "earlier", *OUT, nodes=nodes)

    assert failed.codes == [2, 2]
    assert "in the checkpoint earlier/checkpoints/step-1" in failed.err


# Connecting


def meet(job_store):
    """Return the stores of two ranks, of which the first comes late."""
    with ThreadPoolExecutor() as pool:
        second_store = pool.submit(connection.wait_for_ranks, job_store, 1, 2)
        time.sleep(0.1)
        return connection.wait_for_ranks(job_store, 0, 2), second_store.result()


def test_ranks_that_torchrun_restarts_do_not_find_the_addresses_of_the_dead():
    job_store = dist.HashStore()
    dead_first_store, _ = meet(job_store)
    dead_first_store.set("address", "dead")

    first_store, second_store = meet(job_store)

    assert not second_store.check(["address"])
    first_store.set("address", "alive")
    assert second_store.get("address") == b"alive"


def test_a_node_that_never_starts_is_not_waited_for(nodes, monkeypatch):
    monkeypatch.setattr(connection, "_ARRIVAL_TIMEOUT", timedelta(seconds=1))

    failed = launch(*COMMANDS["eval"], *OUT, nodes=nodes, fault=("api.load_samples", 1, SIGKILL))

    assert failed.codes == [2, -SIGKILL]
    assert "Not all 2 ranks have started" in failed.err


def test_a_node_that_cannot_connect_names_the_remedy_on_both(nodes, monkeypatch):
    monkeypatch.setattr(connection, "_NETWORK_TIMEOUT", timedelta(seconds=1))
    refused = ("distributed.connection.dist.ProcessGroupGloo", 1, RuntimeError("refused"))

    failed = launch(*COMMANDS["eval"], *OUT, nodes=nodes, fault=refused)

    assert failed.codes == [2, 2]
    assert failed.err.count("set GLOO_SOCKET_IFNAME") == 2
