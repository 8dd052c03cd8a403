# One server:  docker compose up -d
# A cluster:   docker compose --profile cluster up -d proxy

x-server: &server
  build: .
  init: true
  restart: unless-stopped
  stop_grace_period: 30s
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - import http.client as h; c = h.HTTPConnection("127.0.0.1", 8765); c.request("GET", "/api/health"); exit(c.getresponse().status != 200)
    interval: 10s
    timeout: 5s
    start_period: 20s

x-tokens: &tokens
  # If this is empty, a lone server makes a token: see `docker compose logs`.
  JAX_MONITOR_TOKEN: ${JAX_MONITOR_TOKEN:-}
  JAX_MONITOR_READ_TOKEN: ${JAX_MONITOR_READ_TOKEN:-}
  JAX_MONITOR_NOTIFY: ${JAX_MONITOR_NOTIFY:-}
  JAX_MONITOR_PUBLIC_URL: ${JAX_MONITOR_PUBLIC_URL:-}

# The S3 server's port is not published. Set S3_SECRET before you publish it.
x-keys: &keys
  AWS_ACCESS_KEY_ID: jax-monitor
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:-unpublished}

x-member: &member
  <<: *server
  profiles: [cluster]
  command: >-
    jax-monitor serve --host 0.0.0.0 --store s3://runs/jax-monitor
    --valkey valkey://valkey:6379 --log-format json
  environment:
    <<: [*tokens, *keys]
    AWS_ENDPOINT_URL: http://s3:8333
    AWS_REGION: us-east-1
  depends_on: [s3, valkey]

services:
  server:
    <<: *server
    ports:
      - "127.0.0.1:8765:8765"
    environment: *tokens
    volumes:
      - runs:/data

  server-a: *member
  server-b: *member

  valkey:
    image: valkey/valkey:9
    profiles: [cluster]
    restart: unless-stopped
    command: [valkey-server, --save, ""]

  s3:
    image: chrislusf/seaweedfs:4.18
    profiles: [cluster]
    restart: unless-stopped
    # The image's entrypoint turns preallocation on, which takes 1 GiB of disk for each volume.
    command: >-
      server -s3 -dir=/data -master.telemetry=false -master.volumeSizeLimitMB=1024 -volume.max=0
      -master.volumePreallocate=false
    environment: *keys
    volumes:
      - objects:/data

  proxy:
    image: traefik:v3.7
    profiles: [cluster]
    restart: unless-stopped
    command:
      - --entryPoints.web.address=:8765
      - --providers.file.filename=/routes.yml
      - --global.checkNewVersion=false
    configs:
      - source: routes
        target: /routes.yml
    ports:
      - "127.0.0.1:8765:8765"
    depends_on: [server-a, server-b]

configs:
  routes:
    content: |
      http:
        routers:
          all:
            rule: PathPrefix(`/`)
            service: servers
        services:
          servers:
            loadBalancer:
              servers:
                - url: http://server-a:8765
                - url: http://server-b:8765
              healthCheck:
                path: /api/health
                interval: 1s
                timeout: 3s

volumes:
  runs:
  objects:
