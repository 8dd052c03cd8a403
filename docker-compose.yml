services:
  server:
    build: .
    init: true
    restart: unless-stopped
    stop_grace_period: 30s
    ports:
      - "127.0.0.1:8765:8765"
    environment:
      # If this is empty, the server makes a token at each start: see `docker compose logs`.
      JAX_MONITOR_TOKEN: ${JAX_MONITOR_TOKEN:-}
    volumes:
      - runs:/data
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import http.client as h; c = h.HTTPConnection("127.0.0.1", 8765); c.request("GET", "/api/health"); exit(c.getresponse().status != 200)
      interval: 10s
      timeout: 5s
      start_period: 20s

volumes:
  runs:
