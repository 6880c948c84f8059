"""URLs, against an S3 server on loopback."""

import itertools
import subprocess
import uuid
from pathlib import Path

import boto3
import fsspec
import h5py
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from s3_server import S3Server
from sftp_server import PASSWORD, serving_sftp
from support import assert_same, cli, cli_json, mean_of, python, refused

import tensorkeep as tk

SECRET = "a-secret-that-must-not-show"


@pytest.fixture(scope="module")
def server():
    server = S3Server()
    with pytest.MonkeyPatch.context() as patch:
        settings = {"ENDPOINT_URL": server.url, "ACCESS_KEY_ID": "testing", "SECRET_ACCESS_KEY": SECRET}
        for name, value in {**settings, "DEFAULT_REGION": "us-east-1", "MAX_ATTEMPTS": "1"}.items():
            patch.setenv(f"AWS_{name}", value)
        patch.setenv("NO_PROXY", "127.0.0.1")
        yield server
    server.close()


@pytest.fixture
def bucket(server):
    server.spoil = server.before_answering = lambda request: None
    name = uuid.uuid4().hex
    boto3.client("s3").create_bucket(Bucket=name)
    return f"s3://{name}"


def weights(seed, size=1000):
    return {f"layer{i}.weight": np.random.default_rng([seed, i]).random(size, np.float32) for i in range(3)}


def open_uploads(bucket):
    return boto3.client("s3").list_multipart_uploads(Bucket=bucket[5:]).get("Uploads", [])


@pytest.mark.parametrize("name", ["m.safetensors", "m.pt", "m.npz", "tf/ckpt"])
def test_a_large_file_goes_there_and_back_in_parts_and_ls_reads_headers(server, bucket, name):
    url, saved = f"{bucket}/{name}", weights(0, 1_500_000)
    server.requests.clear()
    tk.save(saved, url, format="tf" if name == "tf/ckpt" else None)
    assert sum("partNumber" in request["QUERY_STRING"] for request in server.requests) == 3
    assert_same(tk.load(url), saved)
    server.requests.clear()
    assert len(tk.ls(url)["tensors"]) == 3
    ranges = [request["HTTP_RANGE"][6:].split("-") for request in server.requests if "HTTP_RANGE" in request]
    assert 0 < sum(int(last) - int(first) for first, last in ranges) < 1e6


def test_a_restore_downloads_once(server, bucket):
    saved, live = weights(0, 1_500_000), weights(1, 1_500_000)
    with tk.Run(f"{bucket}/run") as run:
        run.save(1, saved)
    server.requests.clear()
    assert run.restore(live) == 1
    assert_same(live, saved)
    ranges = [request["HTTP_RANGE"][6:].split("-") for request in server.requests if "HTTP_RANGE" in request]
    assert 17e6 < sum(int(last) - int(first) for first, last in ranges) < 27e6


def test_a_run_commits_scores_pins_and_prunes(bucket):
    folder = f"{bucket}/run[1]"
    with tk.Run(folder, keep_last=1, keep_best=2, metric="loss") as run:
        for step, loss in enumerate([0.9, 0.1, 0.5, 0.2, 0.8, 0.7]):
            run.save(step, {"model": weights(step)}, {"loss": loss})
            if step == 0:
                run.pin(0)
    assert [entry.step for entry in run.history() if entry.state == "complete"] == [0, 1, 3, 5]
    assert len(fsspec.filesystem("s3", use_listings_cache=False).ls(folder[5:])) == 5
    run.score(5, loss=0.15)
    cli("average", folder, "--best", 2, "-o", f"{bucket}/mean.safetensors")
    expected = {name: mean_of([weights(1)[name], weights(5)[name]]) for name in weights(0)}
    assert_same(tk.load(f"{bucket}/mean.safetensors"), expected)
    assert "exists already" in refused("average", folder, "--best", 2, "-o", f"{bucket}/mean.safetensors")
    state = {"model": weights(9)}
    assert tk.Run(folder).restore(state) == 5
    assert_same(state["model"], weights(5))
    with tk.Run(folder) as successor:
        successor.save(6, state)
    with pytest.raises(tk.ReplacedError), run:
        run.save(7, state)


def test_listings_go_past_a_page_and_hdf5_and_other_stores_open(bucket):
    client = boto3.client("s3")
    for i in range(1001):
        client.put_object(Bucket=bucket[5:], Key=f"run/a-note-{i}.txt", Body=b"")
    tk.save(weights(0), f"{bucket}/run/model-7.pt")
    assert tk.Run(f"{bucket}/run").latest().step == 7
    with h5py.File("a.h5", "w") as file:
        file["w"] = np.arange(3.0)
    client.upload_file("a.h5", bucket[5:], "a.h5")
    assert cli_json("ls", f"{bucket}/a.h5")["tensors"][0]["shape"] == [3]
    with tk.Run("memory://runs/a", keep_last=1) as run:
        for step in (1, 2):
            run.save(step, {"model": weights(step, 200_000)})
    assert_same(tk.load("memory://runs/a")["model"], weights(2, 200_000))


def test_an_object_that_is_replaced_while_it_is_read_is_an_error(bucket):
    tk.save(weights(0, 100_000), f"{bucket}/m.safetensors")
    opened = tk.open(f"{bucket}/m.safetensors")
    tk.save(weights(1, 100_000), f"{bucket}/m.safetensors")
    with pytest.raises(tk.Error, match="changed"):
        opened.load()


def test_passing_errors_are_retried_and_lasting_ones_abort_the_upload(server, bucket):
    def spoil_each(method, *faults):
        pending = list(faults)
        server.spoil = lambda request: pending.pop(0) if pending and request["REQUEST_METHOD"] == method else None
        return pending

    saved = weights(0, 1_000_000)
    pending = spoil_each("PUT", "busy", "busy", "drop")
    tk.save(saved, f"{bucket}/m.pt")
    assert not pending
    pending = spoil_each("GET", "busy", "busy", "drop")
    assert_same(tk.load(f"{bucket}/m.pt"), saved)
    assert not pending
    server.spoil = lambda request: "busy" if "partNumber=2" in request["QUERY_STRING"] else None
    with pytest.raises(tk.StorageError, match=r"m\.pt: cannot write"):
        tk.save(weights(1, 1_000_000), f"{bucket}/m.pt")
    assert not open_uploads(bucket)
    assert_same(tk.load(f"{bucket}/m.pt"), saved)


def test_after_a_conflict_a_small_write_is_tried_again_and_an_upload_is_aborted(server, bucket):
    tk.save(weights(0), "small.pt")
    tk.save(weights(0, 200_000), "large.pt")
    conflicts = []
    server.spoil = lambda request: conflicts.pop() if conflicts and "HTTP_IF_NONE_MATCH" in request else None
    conflicts.append("conflict")
    assert_same(tk.load(tk.convert("small.pt", f"{bucket}/small.pt")), weights(0))
    conflicts.append("conflict")
    with pytest.raises(tk.StorageError, match="another writer"):
        tk.convert("large.pt", f"{bucket}/large.pt")
    assert not open_uploads(bucket)


def test_a_commit_whose_answer_is_lost_counts_once_and_a_store_without_conditions_is_refused(server, bucket):
    seen = set()

    def lose_first_answers(request):
        is_new = request["REQUEST_METHOD"] == "PUT" and request["PATH_INFO"] not in seen
        seen.update([request["PATH_INFO"]] if is_new else [])
        return "lose the answer" if is_new else None

    server.spoil = lose_first_answers
    with tk.Run(f"{bucket}/run") as run:
        run.save(1, {"model": weights(0)})
    assert [(entry.step, entry.state) for entry in run.history()] == [(1, "complete")]
    server.spoil = lambda request: "ignore the condition"
    with pytest.raises(tk.Error, match="ignores conditional writes"), tk.Run(f"{bucket}/other") as run:
        run.save(1, {"model": weights(0)})


def test_a_killed_writer_leaves_only_whole_checkpoints_and_nothing_is_copied(server, bucket):
    script = """
        import sys, numpy as np, tensorkeep as tk
        tk.Run(sys.argv[1]).save(int(sys.argv[2]), {"w": np.full(400_000, int(sys.argv[2]))})
    """
    subprocess.run(python(script, f"{bucket}/run", 1), check=True)
    # Once its manifest is there, a step is whole.
    for moment, latest in (("partNumber", 1), ("manifest.json", 2)):
        writer = subprocess.Popen(python(script, f"{bucket}/run", 2))

        def kill(request, writer=writer, moment=moment):
            if request["REQUEST_METHOD"] == "PUT" and moment in request["RAW_URI"]:
                writer.kill()

        server.before_answering = kill
        assert writer.wait(60) == -9
        assert set(tk.load(f"{bucket}/run")["w"]) == {latest}
    server.before_answering = lambda request: None
    subprocess.run(python(script, f"{bucket}/run", 3), check=True)
    assert tk.load(f"{bucket}/run")["w"].min() == 3
    assert len(fsspec.filesystem("s3", use_listings_cache=False).ls(f"{bucket[5:]}/run")) == 4
    assert not any("HTTP_X_AMZ_COPY_SOURCE" in request for request in server.requests)


@pytest.mark.parametrize("keywords", [{"shard_size": 4000}, {"format": "tf"}, {}], ids=["shards", "tf", "one file"])
def test_a_replacement_that_stops_at_any_request_leaves_the_old_or_the_new(server, bucket, keywords):
    for seed in (0, 1):
        tk.save(weights(seed), f"in{seed}/model.safetensors")
        Path(f"in{seed}/config.json").write_text("{}")
    target = f"{bucket}/m/ckpt" if "format" in keywords else f"{bucket}/m/"
    for allowed in itertools.count():
        server.spoil = lambda request: None
        tk.convert("in0", target, force=True, **keywords)
        changes = itertools.count()

        def stop(request, changes=changes, allowed=allowed):
            is_change = request["REQUEST_METHOD"] in ("PUT", "DELETE", "POST")
            return "forbidden" if is_change and next(changes) >= allowed else None

        server.spoil = stop
        try:
            tk.convert("in1", target, force=True, **keywords)
        except tk.StorageError:
            found = tk.load(target)
            assert_same(found, weights(int(found["layer0.weight"][0] == weights(1)["layer0.weight"][0])))
        else:
            break
    assert_same(tk.load(target), weights(1))
    assert not [name for name in fsspec.filesystem("s3", use_listings_cache=False).find(bucket) if "/." in name]
    # Where only one file changes, one request replaces it, for every reader.
    assert (allowed == 1) == (not keywords)


def test_credentials_reach_no_message(bucket):
    for url in (f"s3://key:{SECRET}@{bucket[5:]}/m.pt", f"{bucket}/m.pt?X-Amz-Signature={SECRET}"):
        message = refused("ls", url)
        assert "no password" in message and SECRET not in message
        with pytest.raises(tk.Error) as raised:
            tk.Run(url)
        assert SECRET not in str(raised.value)
    assert "no such file" in refused("ls", f"{bucket}/absent.pt")


def test_unchanged_tensors_are_copied_inside_the_bucket_and_older_steps_shed_their_state(server, bucket):
    frozen = weights(0, 200_000)
    with tk.Run(f"{bucket}/run", keep_last=3, keep_resumable=1) as run:
        for step in range(1, 6):
            run.wait()
            server.requests.clear()
            run.save(step, {"model": {**frozen, "lora": np.float32([step])}, "optimizer": {"exp_avg": np.ones(1)}})
    assert sum(int(request.get("CONTENT_LENGTH") or 0) for request in server.requests) < 50_000
    assert sum("HTTP_X_AMZ_COPY_SOURCE" in request for request in server.requests) == 1
    assert_same(tk.load(run)["model"], {**frozen, "lora": np.float32([5])})
    assert [entry.resumable for entry in run.history()[2:]] == [False, False, True] and tk.verify(run)


def test_a_resume_takes_about_one_request_a_record(server, bucket):
    state = {"w": np.ones(1)}
    run, counts = tk.Run(f"{bucket}/run"), []
    run.save(1, state)
    for _ in range(2):
        run.wait()
        server.requests.clear()
        run.restore(state)
        counts.append(len(server.requests))
        for score in range(10):
            run.score(1, loss=score)
    assert counts[1] - counts[0] == 10


def test_an_upload_whose_answer_is_lost_has_arrived(server, bucket):
    answers = iter(["lose the answer", "no such upload"])
    is_completion = lambda request: request["REQUEST_METHOD"] == "POST" and "uploadId" in request["QUERY_STRING"]  # noqa: E731
    server.spoil = lambda request: next(answers) if is_completion(request) else None
    tk.save(weights(0, 200_000), f"{bucket}/m.safetensors")
    assert_same(tk.load(f"{bucket}/m.safetensors"), weights(0, 200_000))


def test_a_misspelt_bucket_is_no_new_run_and_a_chain_is_no_path(bucket):
    with pytest.raises(tk.StorageError, match="no such bucket"):
        tk.Run(f"{bucket}x/run").restore({"w": np.ones(1)})
    assert "a chain of URLs" in refused("ls", f"simplecache::{bucket}/m.safetensors")


def test_one_file_is_removed_where_find_lists_only_below_a_folder():
    class LikeAzure(MemoryFileSystem):
        protocol = "likeazure"

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("likeazure://"))

        def find(self, path, **options):
            return [name for name in super().find(path, **options) if name != path]

    fsspec.register_implementation("likeazure", LikeAzure, clobber=True)
    tk.save(weights(0), "likeazure://m/model.safetensors", shard_size=4000)
    tk.save(weights(1), "likeazure://m/model.safetensors")
    assert LikeAzure().ls("m", detail=False) == ["/m/model.safetensors"]


def test_a_run_over_sftp_prunes_only_the_link_to_a_moved_step_and_outlives_its_connection(monkeypatch):
    login = {"username": "trainer", "password": PASSWORD, "allow_agent": False, "look_for_keys": False}
    monkeypatch.setitem(fsspec.config.conf, "sftp", login)
    with serving_sftp() as port:
        url = f"sftp://127.0.0.1:{port}{Path.cwd()}/run"
        with tk.Run(url, keep_last=1) as run:
            run.save(1, weights(1, 200_000))
            run.wait()
            (first,) = Path("run").glob("step-*")
            first.symlink_to(first.rename("archive").resolve())
            run.save(2, weights(2, 200_000))
        assert len(list(Path("run").glob("step-*"))) == 1
        assert_same({name: tk.load("archive")[name] for name in weights(1)}, weights(1, 200_000))
        live = weights(0, 200_000)
        fsspec.core.url_to_fs(url)[0].client.close()
        assert tk.Run(url).restore(live) == 2
    assert_same(live, weights(2, 200_000))
