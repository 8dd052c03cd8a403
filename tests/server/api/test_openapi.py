"""This also runs with the oldest FastAPI that we allow."""


def test_the_api_describes_itself(server):
    assert "/api/runs/{run_id}" in server.http.get("/openapi.json").json()["paths"]
