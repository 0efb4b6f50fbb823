# ORTHOSTREAM_API_KEY=$(openssl rand -hex 24) docker compose up --build
# Keep the key, and any other ORTHOSTREAM_* setting, in a .env file beside this one.
name: orthostream

x-orthostream: &orthostream
  build: .
  init: true
  restart: unless-stopped
  stop_grace_period: 30s
  env_file:
    - path: .env
      required: false
  environment:
    ORTHOSTREAM_REDIS_URL: redis://redis:6379
    ORTHOSTREAM_API_KEY: ${ORTHOSTREAM_API_KEY:?the API needs a key. Put ORTHOSTREAM_API_KEY=<a long random string> in .env}
  volumes:
    - archive:/data # the sources' events, which every API replica and worker must see
  depends_on:
    redis:
      condition: service_healthy

services:
  api:
    <<: *orthostream
    command: [serve, --no-worker, --host, 0.0.0.0, --port, "8000"]
    ports:
      - 127.0.0.1:8000:8000 # put a TLS proxy in front before opening it wider
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/readyz', timeout=3)"]
      interval: 10s
      timeout: 5s
      start_period: 60s

  worker:
    <<: *orthostream
    command: [worker]

  redis:
    image: redis:7.4-alpine
    restart: unless-stopped
    # An acknowledged event is on disk, and no stream is ever evicted. The last line saves processor time:
    # events hardly compress, and a day's receipts expire together.
    command: >
      redis-server
      --appendonly yes --appendfsync always --maxmemory-policy noeviction
      --rdbcompression no --lazyfree-lazy-expire yes
    volumes:
      - redis-data:/data
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 5s
      timeout: 3s
      start_period: 60s

volumes:
  archive:
  redis-data:
