"""However a process ends, it does end, and its rows are kept."""

import re
import signal

import pytest

from harness.cases import combinations, thorough
from harness.processes import Process, cli, until
from harness.stored import Stored

ENDLESS = """
    def step(i, x):
        return jnp.sin(mc.snapshot("x", x, i, every=EVERY, when=i < UNTIL) + 1)
    def loop():
        # XLA runs it on the calling thread, unless its input is not ready.
        endless = jax.jit(lambda x: jax.lax.fori_loop(0, 2**31 - 1, step, x[0]))
        square = jnp.ones((SIZE, SIZE))
        endless.lower(square).compile()(square @ square).block_until_ready()
"""


def assert_ended(server, client, status):
    stored = Stored(server.store / client.run_id)
    assert stored.attrs["status"] == status
    assert len(re.findall("recording to", client.stderr)) == 1
    return stored["x"]


@pytest.mark.parametrize(
    ("last_line", "code", "status"),
    [
        ("raise ValueError('boom')", 1, "failed"),
        ("raise KeyboardInterrupt", -signal.SIGINT, "stopped"),
        ("raise SystemExit(0)", 0, "finished"),
        ("with run: raise SystemExit(3)", 3, "failed"),
        ("raise SystemExit(2)", 2, "failed"),
        pytest.param("import sys; sys.exit('')", 1, "failed", marks=thorough),
        pytest.param("exit(1)", 1, "failed", marks=thorough),
    ],
)
def test_an_uncaught_exception_sets_the_status(script, server, last_line, code, status):
    client = script(f"run = mc.run()\nmc.snapshot('x', 1, 0)\n{last_line}").finish(code)

    assert assert_ended(server, client, status).value.tolist() == [1]


@pytest.mark.parametrize("call", ["leave", pytest.param("sys.exit", marks=thorough)])
def test_an_exit_code_fails_the_run_and_says_where_it_came_from(tmp_path, server, spool, call):
    code = f"""if True:
        import sys
        from sys import exit as leave
        import monitor_client as mc
        def main():
            return mc.snapshot("x", 3, 0)
        {call}(main())
    """
    client = Process(tmp_path / "early.py", code, url=server.url, spool=spool).finish(3)

    assert_ended(server, client, "failed")
    error = Stored(server.store / client.run_id).attrs["error"]
    assert f"{call}(main())" in error
    assert error.endswith("SystemExit: 3\n")


def test_an_exit_that_does_not_end_the_process_fails_nothing(script, server):
    code = """
        import sys, threading
        mc.snapshot("x", 1, 0)
        threading.Thread(target=sys.exit, args=(1,)).start()
        try:
            sys.exit(1)
        except SystemExit as error:
            assert error.code == 1
            error.code = 0
            raise
    """
    assert_ended(server, script(code).finish(), "finished")


HOLDS_THE_GIL = """
    import ctypes, signal
    from monitor_core.protocol import limits
    limits.SIGTERM_SECONDS = 1
    run = mc.run()
    mc.snapshot("x", 1, 0)
    run.flush()
    def hold():  # PyDLL keeps the GIL, and system() waits for a line whatever signal comes
        ctypes.PyDLL(None).system(b"echo holding; exec >&- 2>&-; read line")
"""


def test_sigterm_ends_native_code_that_holds_the_gil(script):
    client = script(HOLDS_THE_GIL + "    hold()")
    client.expect("holding")

    client.signal(signal.SIGTERM)

    assert client.popen.wait(60) == -signal.SIGTERM
    client.popen.stdin.close()


def test_the_watchdog_heeds_no_other_signal_no_child_and_no_later_handler(script, server):
    code = """
    import os, time
    signal.signal(signal.SIGUSR1, lambda *_: None)
    signal.raise_signal(signal.SIGUSR1)
    if not os.fork():
        signal.raise_signal(signal.SIGTERM)
    assert os.wait()[1] == signal.SIGTERM
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.raise_signal(signal.SIGTERM)
    time.sleep(limits.SIGTERM_SECONDS + 0.5)
    """
    assert_ended(server, script(HOLDS_THE_GIL + code).finish(), "finished")


@pytest.mark.parametrize(  # the small loop runs on the main thread, and the large one on XLA's
    ("start", "size"), combinations(["loop()", "with mc.run(): loop()"], [2, 2000])
)
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda n: n.name)
def test_a_signal_ends_a_jitted_loop_and_stops_its_run(script, server, number, size, start):
    client = script(f"{ENDLESS}\n    EVERY, UNTIL, SIZE = 1000, 2**31 - 1, {size}\n    {start}")
    until(lambda: server.run(client.run_id).get("rows"))

    client.signal(number)

    assert client.popen.wait(60) in ((-number,) if number == signal.SIGTERM else (-number, 1))
    steps = assert_ended(server, client, "stopped").step.tolist()
    assert steps == list(range(0, 1000 * len(steps), 1000))


def test_sigterm_is_heeded_while_the_main_thread_is_inside_xla(script, server):
    client = script(f"{ENDLESS}\n    EVERY, UNTIL, SIZE = 1, 3, 8\n    loop()")
    until(lambda: server.run(client.run_id).get("rows"))

    client.signal(signal.SIGTERM)

    client.finish(-signal.SIGTERM)
    assert assert_ended(server, client, "stopped").step.tolist() == [0, 1, 2]


def test_sigterm_without_a_server_leaves_every_recorded_row_in_the_spool(script, server, spool):
    code = "for i in range(10**9): print(mc.snapshot('x', i, i))"
    client = script(code, url="127.0.0.1:1")
    client.expect("\n300\n")

    client.signal(signal.SIGTERM)

    client.finish(-signal.SIGTERM)
    assert cli("sync", spool=spool, url=server.url).returncode == 0
    printed = [int(word) for word in client.stdout.split()]
    assert assert_ended(server, client, "stopped").value.tolist() == printed


@pytest.mark.parametrize("order", ["{handle}; {record}", "{record}; {handle}"])
def test_a_programs_own_sigterm_handler_stays_in_charge(script, server, order):
    setup = order.format(
        handle="signal.signal(signal.SIGTERM, lambda *_: print('mine'))",
        record="mc.snapshot('x', 0, 0)",
    )
    code = f"import signal; {setup}; signal.raise_signal(signal.SIGTERM); mc.snapshot('x', 1, 1)"

    client = script(code).finish()

    assert client.stdout == "mine\n"
    assert assert_ended(server, client, "finished").step.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("size", "handler"), combinations([2, 2000], ["sys.exit(0)", "run.close() or sys.exit(0)"])
)
def test_a_handler_that_exits_in_a_jitted_loop_gets_its_exit(script, server, size, handler):
    code = f"""
    import signal, sys
    EVERY, UNTIL, SIZE = 1000, 2**31 - 1, {size}
    signal.signal(signal.SIGTERM, lambda *_: {handler})
    with mc.run() as run:
        loop()
    """
    client = script(ENDLESS + code)
    until(lambda: server.run(client.run_id).get("rows"))

    client.signal(signal.SIGTERM)

    assert client.popen.wait(60) == 0, client.stderr
    status = "finished" if "close" in handler else "stopped"
    steps = assert_ended(server, client, status).step.tolist()
    assert steps == list(range(0, 1000 * len(steps), 1000))


@pytest.mark.parametrize("size", [2, pytest.param(2000, marks=thorough)])
def test_such_a_handler_gets_its_exit_code_without_a_with_block_too(script, server, size):
    code = f"""
    import signal, sys
    EVERY, UNTIL, SIZE = 1000, 2**31 - 1, {size}
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
    loop()
    """
    client = script(ENDLESS + code)
    until(lambda: server.run(client.run_id).get("rows"))

    client.signal(signal.SIGTERM)

    assert_ended(server, client.finish(7), "stopped")


def test_a_thread_that_outlives_the_script_keeps_its_rows(script, server):
    code = """
        import threading
        def work():
            threading.main_thread().join()
            mc.snapshot("x", 1, 1)
        threading.Thread(target=work).start()
        mc.snapshot("x", 0, 0)
    """
    assert assert_ended(server, script(code).finish(), "finished").step.tolist() == [0, 1]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_children_have_runs_of_their_own_and_leave_the_parents_alone(script, server, method):
    code = f"""
        import multiprocessing, time
        def work(n):
            mc.snapshot("x", n, 0)
            1 / n
        if __name__ == "__main__":
            context = multiprocessing.get_context("{method}")
            with mc.run("parent") as run:
                mc.snapshot("x", 7, 0)
                for n in (1, 0):
                    child = context.Process(target=work, args=(n,))
                    child.start()
                    child.join()
                idle = context.Process(target=time.sleep, args=(600,))
                idle.start()
                idle.terminate()
                idle.join()
                mc.snapshot("x", 8, 1)
    """
    client = script(code).finish()

    runs = [Stored(server.store / id_) for id_ in re.findall(r"/runs/(\S+)", client.stderr)]
    assert [(run["x"].value.tolist(), run.attrs["status"]) for run in runs] == [
        ([7, 8], "finished"),
        ([1], "finished"),
        ([0], "failed"),
    ]


def test_a_bare_fork_that_leaves_the_with_block_does_not_close_the_run(script, server):
    code = """
        import os, sys
        with mc.run():
            if not os.fork():
                sys.exit(5)
            os.wait()
            mc.snapshot("x", 0, 0)
            mc.snapshot("x", 1, 1)
    """
    assert assert_ended(server, script(code).finish(), "finished").step.tolist() == [0, 1]


def test_a_notebook_records_across_cells_and_errors_and_closes_with_its_kernel(server):
    from jupyter_client.manager import start_new_kernel

    manager, kernel = start_new_kernel()
    output = []

    def cell(code):
        reply = kernel.execute(code, reply=True, timeout=90)
        while kernel.iopub_channel.msg_ready():  # also what a thread has printed between cells
            output.append(kernel.get_iopub_msg()["content"].get("text", ""))
        return reply["content"]["status"]

    try:
        loop = (
            "jax.lax.fori_loop(0, 3, lambda i, x: mc.progress(i, 3) or mc.snapshot('x', x, i), 1)"
        )
        assert cell("import jax, monitor_client as mc") == cell(f"int({loop})") == "ok"
        assert cell("1 / 0") == "error"
        assert cell(f"int({loop})") == "ok"
        until(lambda: cell("pass") and "3/3" in "".join(output))
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel()

    (run_id,) = re.findall(r"/runs/(\S+)", "".join(output))
    stored = Stored(server.store / run_id)
    assert (stored.attrs["status"], stored["x"].step.tolist()) == ("finished", [0, 1, 2] * 2)
