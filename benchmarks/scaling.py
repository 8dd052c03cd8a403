"""Ten times the rows: time, peak memory and files, each in fresh processes."""

import shutil
import statistics

from benchmarks.method import line

from harness.processes import ROOT, Process, Server
from harness.stored import Stored

REPEATS = 3
LOOP = f"""
    import sys, time
    sys.path.insert(0, {str(ROOT)!r})
    import monitor_client as mc
    from benchmarks import loops
    loop = getattr(loops, sys.argv[1])(int(sys.argv[2]))
    with mc.run() as run:
        start = time.perf_counter()
        loop()
        run.flush()
        print("took", time.perf_counter() - start)
    print("closed")
    input()
"""


def peak_mib(process):
    with open(f"/proc/{process.popen.pid}/status") as status:
        return next(int(each.split()[1]) for each in status if each.startswith("VmHWM")) / 1024


def once(folder, loop, rows):
    server = Server(folder).start()
    client = Process(folder / "loop.py", LOOP, loop, rows, url=server.url, spool=folder / "spool")
    try:
        client.expect("closed")
        stored = server.store / client.run_id
        assert Stored(stored).group["x/step"].shape == (rows,)
        files = sum(path.is_file() for path in stored.rglob("*"))
        return (
            float(client.expect(r"took (\S+)")[1]),
            peak_mib(client),
            peak_mib(server.process),
            files,
        )
    finally:
        client.kill()
        server.kill()
        shutil.rmtree(folder)


def compare(server, loop, rows):
    folder = server.store.parent / "scaling"
    pairs = [[once(folder, loop, n) for n in (rows // 10, rows)] for _ in range(REPEATS)]
    return [
        list(map(statistics.median, zip(*each, strict=True))) for each in zip(*pairs, strict=True)
    ]


def measure(server):
    for work, loop, rows in [
        ("1 to 10 million scalars", "scalars", 10_000_000),
        ("10 to 100 million scalars", "scalars", 100_000_000),
        ("400 to 4,000 rows of 1 MiB", "large_rows", 4_000),
    ]:
        short, long = compare(server, loop, rows)
        time, client, serving, _ = (b / a for a, b in zip(short, long, strict=True))
        yield line(work, f"{time:.1f}× the time", "≤ 11×", time <= 11)
        memory = (
            f"client {client:.2f}× ({long[1]:.0f} MiB), server {serving:.2f}× ({long[2]:.0f} MiB)"
        )
        yield line(work, f"peak memory: {memory}", "flat: ≤ 1.25×", max(client, serving) <= 1.25)
        if rows == 10_000_000:
            yield line("10 million scalars", f"{long[3]} files", "< 1,000", long[3] < 1000)
