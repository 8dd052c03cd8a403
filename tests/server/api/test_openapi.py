"""This also runs with the oldest FastAPI that we allow."""


def test_the_api_describes_itself(server):
    paths = server.http.get("/openapi.json").json()["paths"]

    assert set(paths) >= {"/api/health", "/api/runs", "/api/runs/{run_id}"}
