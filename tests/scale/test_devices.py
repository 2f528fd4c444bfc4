"""Rows on several devices or processes give the fit that they would give on one."""

import os
import socket
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def run(*argument_lists):
    environment = os.environ | {"PYTHONPATH": str(HERE.parent.parent)}
    options = {"stdout": subprocess.PIPE, "text": True, "env": environment}
    command = [sys.executable, HERE / "worker.py"]
    workers = [subprocess.Popen([*command, *each], **options) for each in argument_lists]
    try:
        outputs = [worker.communicate(timeout=400)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0] * len(workers)
    return outputs


def test_rows_sharded_over_four_devices_reach_the_optimum():
    run([])


def run_two(check):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    return run([address, "0", check], [address, "1", check])


def test_two_processes_with_unequal_rows_end_with_the_same_optimum():
    first, second = (each.splitlines()[-1] for each in run_two("on_two_processes"))
    assert bytes.fromhex(first) == bytes.fromhex(second)


def test_shares_that_lack_a_class_weights_or_rows_give_the_fit_and_folds_of_the_whole():
    run_two("with_lopsided_shares")


def test_what_a_process_holds_and_exchanges_does_not_grow_with_the_others_rows():
    run_two("as_the_other_grows")
