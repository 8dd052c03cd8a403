"""Everything that reads a run sees the same rows."""

import io
import itertools
import warnings

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import monitor_client as mc
from monitor_server.dashboard.charts.spans import Spans

from harness import feeds, histories, runs, wire

NUMBER, MAYBE_NAN = 0, 1


def store(server, blocks, resumes):
    """Each attempt is a fresh fit of the same process or, where ``resumes`` says so, a new one."""
    run_id, first, writer = wire.hello().run, 0, None
    for (attempt, own), resumed in zip(
        itertools.groupby(blocks, lambda block: block.fit), resumes, strict=False
    ):
        if writer and resumed:
            writer.commit(next(numbers), ending=wire.FINISHED)  # noqa: F821
            writer.__exit__(None, None, None)
        if not writer or resumed:
            writer = runs.writer(server, run=run_id, resumed=bool(writer))
            first, numbers = attempt, itertools.count(1)
        writer.send(next(numbers), *(type(b)(b.series, b.columns, attempt - first) for b in own))
    with writer:
        writer.commit(next(numbers), ending=wire.FINISHED)
    return run_id


def opened(node):
    data = node.to_dataset()
    places = zip(*np.nonzero(data["mask"].values), strict=True)
    chains, steps, numbers = (data[name].values for name in ("chain", "step", "number"))
    return {(chains[c], steps[s]): numbers[c, s] for c, s in places}


def downloaded(server, run_id, folder):
    found = {}
    for chain in range(4):
        query = {"folder": folder, "leaf": NUMBER, "chain": chain}
        if (answer := server.http.get(f"/api/runs/{run_id}/leaf.npy", params=query)).is_success:
            found[chain] = np.load(io.BytesIO(answer.content)).tolist()
    return found


def charted(server, run_id, folder):
    """A row's number is also its time, so the latest at a step is the greatest."""
    subject = {"kind": "lines", "folder": folder, "leaf": NUMBER, "chains": [0, 1, 2, 3]}
    spans = Spans(*feeds.cells(server, run_id, **subject).T)
    solid = spans.only(np.argsort(spans.high))
    solid = solid.only(solid.replaced == 0)
    return dict(zip(zip(solid.chain, solid.high_x, strict=True), solid.high, strict=True))


def sampled(server, run_id, folder, **query):
    query = {"folder": folder, "leaf": NUMBER, "other_leaf": NUMBER, **query}
    table, plots = (
        server.http.get(f"/api/runs/{run_id}/draws/{route}", params=query).json()
        for route in ("table", "plots")
    )
    points = (plots[kind] for kind in ("pair", "divergent"))
    draws = {
        (c, s): x for p in points for c, s, x in zip(p["chain"], p["step"], p["x"], strict=True)
    }
    assert table["chains"] * table["draws"] == len(draws)
    np.testing.assert_allclose(table["estimates"][0]["mean"], np.mean([*draws.values()]))
    return table, draws


def converted(source, chains):
    with warnings.catch_warnings(action="ignore"):
        numbers = mc.to_arviz(source, chains=chains).posterior["number"]
    places = itertools.product(numbers["chain"].values, numbers["draw"].values)
    return dict(zip(places, numbers.values.ravel(), strict=True))


@settings(max_examples=40)
@given(
    histories.histories(),
    st.sets(st.integers(0, 60), min_size=1, max_size=4),
    st.lists(st.booleans(), min_size=4, max_size=4),
)
def test_every_reader_sees_the_rows_of_a_replay(server, rows, odd, resumes):
    def values(form, number):
        maybe_nan = np.where(np.isin(number, list(odd)), np.nan, 1)
        return {"number": number, "odd": maybe_nan[:, None] * np.ones(1 + form)}

    odd = histories.without_openings(rows, odd)
    run_id = store(server, list(histories.blocks(rows, values, "posterior")), resumes)
    expected, tree = histories.expected(rows), mc.open_run(server.store / run_id)
    roles = feeds.roles(server, run_id)

    assert len(roles["series"]) == len(expected)
    for told in roles["series"]:
        folder, node = told["folder"], tree[told["folder"]]
        current, superseded = expected[form := node["odd"].shape[-1] - 1]
        numbers = {key: row.number for key, row in current.items()}
        chains = sorted({chain for chain, _ in numbers})
        of_chain = {c: [[s, n] for (own, s), n in numbers.items() if own == c] for c in chains}

        assert (told["superseded"], "superseded" in node.attrs) == (superseded, superseded)
        assert [c for first, last in told["chains"] for c in range(first, last + 1)] == chains
        assert opened(node) == charted(server, run_id, folder) == numbers
        assert downloaded(server, run_id, folder) == {
            c: [n for _, n in of_chain[c]] for c in chains
        }
        sweep = {"kind": "sweep", "folder": folder, "leaf": NUMBER, "chain": chains[-1]}
        assert sorted(feeds.cells(server, run_id, **sweep)[:, 1:].tolist()) == of_chain[chains[-1]]

        if folder == roles["draws"]:
            assert form == rows[-1].form
            for all_chains in (False, True):
                table, draws = sampled(server, run_id, folder, all_chains=all_chains)
                assert draws.items() <= numbers.items()
                assert len(draws) + table["left_out"] == len(numbers)
                if len({step for _, step in draws}) == table["draws"]:
                    taken = None if all_chains else sorted({chain for chain, _ in draws})
                    assert converted(server.store / run_id, taken) == draws

    judged = (own.values() for own, superseded in expected.values() if not superseded)
    nans = sorted(row.step for own in judged for row in own if row.number in odd)
    finding = runs.findings(server, run_id).get("non_finite")
    assert ([finding["evidence"]["step"]] if finding else []) == nans[:1]
    assert roles["draws"]


def test_chains_that_resume_at_different_steps_are_each_cut_at_their_own(server):
    with mc.run() as run:
        for step in range(10):
            mc.snapshot("x", np.full(2, step), step, chain=np.arange(2))
    with mc.run(resume=run.id):
        for chain, first in enumerate([3, 7]):
            for step in range(first, 10):
                mc.snapshot("x", 100 + step, step, chain=chain)

    expected = [*range(7), 107, 108, 109]
    assert mc.open_run(run)["x"]["value"].sel(chain=1).values.tolist() == expected
    assert downloaded(server, run.id, "x")[1] == expected


def test_a_busy_server_tells_no_role_that_it_has_not_worked_out(new_server):
    hurried = "from monitor_server.dashboard import feed; feed._ROLES_TURN_SECONDS = 0"
    server = new_server(prelude=hurried).start()
    fits = [runs.rows(range(5), np.ones((5, size)), "x", 0, size - 1) for size in (1, 2, 3)]

    told = feeds.roles(server, store(server, fits, [False] * 3))

    assert [each["superseded"] for each in told["series"]] == [True, True, False]
