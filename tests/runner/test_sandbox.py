import os
import socket
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from shardbot.runner.host import Host
from shardbot.runner.mounts import mount_arguments
from shardbot.runner.sandbox import Limits, Sandbox, _missing_gpu_device
from shardbot.runner.server import TaskFailed, start_server
from shardbot.trees.overlay import Build, lay_out
from shardbot_validator.protocol.tasks import Task
from tests.programs import require, require_sandbox

PYTHON = [Path(sys.prefix), Path(sys.base_prefix)]


@pytest.fixture(autouse=True, scope="module")
def bubblewrap():
    require_sandbox()


def run(source, sandbox=None, readable=(), env=None):
    """What `source` prints on both streams."""
    launch = sandbox or Sandbox()
    with launch([sys.executable, "-c", source], env=env or {}, readable=[*PYTHON, *readable]) as process:
        return b"".join(process.communicate(timeout=240)).decode().strip()


def plant(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("planted")
    return path


def reading(path):
    return f"print(open({str(path)!r}).read())"


def running_with(word):
    return [p for p in psutil.process_iter(["cmdline"]) if word in " ".join(p.info["cmdline"] or ())]


def test_only_the_given_folders_can_be_read(tmp_path):
    given, secret = plant(tmp_path / "given/file"), plant(tmp_path / "secret")
    assert run(reading(given), readable=[given.parent]) == "planted"
    assert "FileNotFoundError" in run(reading(secret), readable=[given.parent])


def test_of_the_library_path_only_pythons_own_folders_are_passed_on(monkeypatch, tmp_path):
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{tmp_path}:{sys.base_prefix}/lib")
    assert run("import os; print(os.environ['LD_LIBRARY_PATH'])") == f"{sys.base_prefix}/lib"


def test_hidden_paths_are_masked_inside_a_readable_folder_but_what_is_given_below_them_is_not(tmp_path):
    key, database, build = plant(tmp_path / "key"), plant(tmp_path / "state/db"), plant(tmp_path / "state/build/torch")
    sandbox, readable = Sandbox(hidden=[key, database.parent, tmp_path / "absent"]), [tmp_path, build.parent]
    assert "planted" not in run(reading(key), sandbox, readable)
    assert "planted" not in run(reading(database), sandbox, readable)
    assert run(reading(build), sandbox, readable) == "planted"
    assert "Read-only" in run(f"open('{tmp_path}/state/new', 'w')", sandbox, readable)


def test_the_home_folder_stays_hidden_even_when_it_is_on_the_import_path(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    secret = plant(tmp_path / "home/.netrc")
    for readable in (tmp_path / "home", tmp_path, Path("/")):
        assert "FileNotFoundError" in run(reading(secret), readable=[readable])


def test_a_folder_can_be_read_through_the_links_that_name_it_and_a_link_opens_nothing_else(tmp_path):
    plant(tmp_path / "real/lib/file")
    (tmp_path / "current").symlink_to("real")
    (tmp_path / "alias").symlink_to(tmp_path / "current/lib")
    (tmp_path / "real/lib/out").symlink_to(plant(tmp_path / "secret"))
    assert run(reading(tmp_path / "alias/file"), readable=[tmp_path / "alias"]) == "planted"
    assert "FileNotFoundError" in run(reading(tmp_path / "alias/out"), readable=[tmp_path / "alias"])


def test_no_process_inside_has_our_environment(monkeypatch):
    monkeypatch.setenv("PLANTED_SECRET", "planted")
    source = """
import contextlib, glob
for name in glob.glob("/proc/*/environ"):
    with contextlib.suppress(OSError):
        print(open(name).read())
"""
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE):  # /proc shows the environment that a process started with.
        seen = run(source, env={"GIVEN": "yes"})
    assert "GIVEN=yes" in seen
    assert "planted" not in seen


def test_nothing_written_reaches_the_host_or_the_next_sandbox(tmp_path):
    given = plant(tmp_path / "given/file")
    for path in (given, given.with_name("new"), "/new", "/dev/new"):
        assert "Read-only" in run(f"open({str(path)!r}, 'w')", readable=[given.parent])
    name = uuid.uuid4().hex
    assert run(f"import os; open('{name}', 'w'); print(os.getcwd() == os.environ['TMPDIR'])") == "True"
    assert not Path("/tmp", name).exists()
    assert "FileNotFoundError" in run(reading(name))


def test_a_server_on_the_hosts_loopback_is_out_of_reach_unless_the_network_is_given():
    with socket.create_server(("127.0.0.1", 0)) as server:
        source = f"import socket; socket.create_connection({server.getsockname()}); print('connected')"
        assert "ConnectionRefusedError" in run(source)
        assert run(source, Sandbox(network=True)) == "connected"


@pytest.mark.parametrize(
    ("limits", "source", "said"),
    [
        (Limits(seconds=1), "while True: pass", "ran for more than 1 s"),
        (
            Limits(memory_mib=150),
            "import os, time; os.fork(); os.fork(); held = b'x' * (60 << 20); time.sleep(200)",
            "used more than 150 MiB of memory",
        ),
        (Limits(output_mib=1), "import time\nwhile True: print('x' * 99999); time.sleep(0.001)", "more than 1 MiB"),
        (Limits(disk_mib=2), "for n in range(9): open(str(n), 'wb').write(bytes(1 << 20))", "No space left"),
        (Limits(disk_mib=2), "for n in range(9): open(f'/dev/shm/{n}', 'wb').write(bytes(1 << 20))", "No space left"),
    ],
    ids=["time", "memory of all processes", "output", "disk", "shared memory"],
)
def test_going_over_a_limit_is_stopped_and_named(limits, source, said):
    output = run(source, Sandbox(limits=limits))
    assert said in output[-300:]
    assert len(output) < 2 << 20


def test_processes_are_limited():
    source = """
import os, time
for _ in range(40):
    if os.fork() == 0:
        break
time.sleep(200)
"""
    # The kernel refuses the fork, except to root, whom the watchdog stops.
    output = run(source, Sandbox(limits=Limits(processes=10)))
    assert "BlockingIOError" in output or "more than 10 processes" in output


def test_memory_that_forks_share_counts_once():
    source = "import os, time; held = b'x' * (60 << 20); os.fork(); os.fork(); time.sleep(1); print('done')"
    assert "stopped" not in run(source, Sandbox(limits=Limits(memory_mib=150)))


def test_a_writable_folder_is_written_on_the_host_and_held_to_the_disk_limit(tmp_path):
    source = "import time\nfor n in range(4): open(str(n), 'wb').write(bytes(1 << 20))\ntime.sleep(200)"
    assert "wrote more than 2 MiB" in run(source, Sandbox(writable=tmp_path, limits=Limits(disk_mib=2)))
    assert (tmp_path / "0").exists()


def test_leaving_ends_even_a_process_that_detached_itself():
    word = uuid.uuid4().hex
    source = f"import os, time; os.fork() or (os.setsid(), print('{word}', flush=True)); time.sleep(200)"
    with Sandbox()([sys.executable, "-c", source], env={}, readable=PYTHON) as process:
        process.stdout.readline()
        assert running_with(word)
    assert not running_with(word)


def test_the_sandbox_outlives_the_thread_that_started_it():
    context = Sandbox()(["cat"], env={}, readable=[])
    with ThreadPoolExecutor(1) as pool:
        process = pool.submit(context.__enter__).result()
        time.sleep(0.5)
    time.sleep(0.2)
    assert process.communicate(b"alive")[0] == b"alive"
    context.__exit__(None, None, None)


def test_the_sandbox_dies_with_a_killed_worker():
    word = uuid.uuid4().hex
    source = f"""
from shardbot.runner.sandbox import Sandbox
with Sandbox()(["sh", "-c", "echo {word}; sleep 200; true"], env={{}}, readable=[]) as process:
    print(process.stdout.readline(), flush=True)
    process.wait()
"""
    with subprocess.Popen([sys.executable, "-c", source], stdout=subprocess.PIPE) as worker:
        worker.stdout.readline()
        inside = psutil.Process(worker.pid).children(recursive=True)
        worker.kill()
    assert inside
    psutil.wait_procs(inside, timeout=2)
    assert not running_with(word)


def test_one_gpus_devices_are_bound_in():
    assert not any("nvidia" in word for word in mount_arguments([], [], None, None, 1))
    devices = {word for word in mount_arguments([], [], None, 3, 1) if "nvidia" in word}
    assert devices == {"/dev/nvidia3", "/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"}


def test_a_missing_bubblewrap_or_gpu_is_named(monkeypatch, tmp_path):
    assert "no /dev/nvidia99" in Sandbox(gpu=99).problem()
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "not installed" in Sandbox().problem()


def test_device_files_that_a_reboot_left_out_are_made_or_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    plant(tmp_path / "nvidia0"), plant(tmp_path / "nvidiactl")
    assert _missing_gpu_device(0, tmp_path) == tmp_path / "nvidia-uvm"
    modprobe = tmp_path / "nvidia-modprobe"
    modprobe.write_text(f'#!/bin/sh\n[ "$*" = "-u -c0" ] && : > {tmp_path}/nvidia-uvm\n')
    modprobe.chmod(0o755)
    assert _missing_gpu_device(0, tmp_path) is None


def with_proc_covered(*command, before="true"):
    """Runs `command` as NVIDIA's containers would, in a mount namespace of its own."""
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    script = f'{before} && mount -t tmpfs none /proc/driver && exec "$@"'
    require(subprocess.run([*unshare, "true"], check=False).returncode == 0, "needs a mount namespace")
    root = Path(__file__).parents[2]
    return subprocess.run([*unshare, "sh", "-c", script, "sh", *command], cwd=root, capture_output=True, text=True)


def test_where_proc_is_partly_covered_the_sandbox_starts_and_keeps_its_promises():
    promises = "our_environment or given_folders or nothing_written or hosts_loopback or detached or limited or orphan"
    done = with_proc_covered(sys.executable, "-m", "pytest", "-p", "no:cacheprovider", __file__, "-k", promises)
    assert " 7 passed" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize("whole_proc_elsewhere", [False, True])
def test_a_whole_proc_mounted_anywhere_gives_the_sandbox_its_own_processes_again(whole_proc_elsewhere, tmp_path):
    source = "from shardbot.runner.sandbox import has_own_processes; print(has_own_processes())"
    before = f"mount --rbind /proc {tmp_path}" if whole_proc_elsewhere else "true"
    done = with_proc_covered(sys.executable, "-c", source, before=before)
    assert done.stdout.strip() == str(whole_proc_elsewhere)
    assert ("can see and signal" in done.stderr) != whole_proc_elsewhere


def test_an_orphan_counts_towards_the_limits_and_can_name_its_threads_as_cuda_does():
    source = """
import os, time
if os.fork() == 0:
    if os.fork() == 0:
        print("named", open(f"/proc/self/task/{os.getpid()}/comm", "w").write("cuda"), flush=True)
        held = b"x" * (200 << 20)
        time.sleep(200)
    os._exit(0)
time.sleep(200)
"""
    output = run(source, Sandbox(limits=Limits(memory_mib=150)))
    assert "named 4" in output and "used more than 150 MiB" in output


def test_real_gloo_ranks_talk_over_the_private_loopback():
    source = """
import os, torch, torch.distributed as dist
rank = int(os.fork() == 0)
dist.init_process_group("gloo", init_method="tcp://localhost:29500", rank=rank, world_size=2)
dist.all_reduce(total := torch.tensor(rank + 1))
rank or print("sum", int(total), flush=True)
os._exit(0) if rank else os.wait()
"""
    assert "sum 3" in run(source, readable=Build.of(sys.executable).folders)


class Idle(Task[None]):
    handler = "server.forking:die_with_parent"


def test_the_validators_caller_learns_why_the_sandbox_stopped_it():
    host = Host(launcher=Sandbox(limits=Limits(seconds=3)))
    stopped = pytest.raises(TaskFailed, match="the sandbox stopped it: it ran for more than 3 s")
    with lay_out(Build.of(sys.executable), {}) as tree, start_server(tree, host) as server, stopped:
        for _ in range(600):
            server.run(Idle())
            time.sleep(0.1)


def test_a_flood_of_output_does_not_bury_the_reason():
    host = Host(launcher=Sandbox(limits=Limits(output_mib=1)))
    stopped = pytest.raises(TaskFailed, match=r"early: the sandbox stopped it: it printed more than 1 MiB$")
    with lay_out(Build.of(sys.executable), {}) as tree, stopped:
        (tree.root / "sitecustomize.py").write_text("import os\nwhile True: os.write(2, b'x' * 5000)")
        with start_server(tree, host) as server:
            server.run(Idle())


@pytest.mark.cuda
@pytest.mark.skipif(not Path("/dev/nvidia0").exists(), reason="needs a GPU")
def test_a_tensor_is_computed_on_the_one_gpu():
    source = "import torch; print(torch.cuda.device_count(), int(torch.ones(3, device='cuda').sum()))"
    assert run(source, Sandbox(gpu=0), Build.of(sys.executable).folders) == "1 3"
