# Profiles: "replicas" adds three replicas behind a proxy; "monitoring" adds Prometheus and Grafana.
name: ctrserve

x-locked-down: &locked-down
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-server: &server
  <<: *locked-down
  build: {context: ., target: serve}
  command: [serve]
  environment:
    CTRSERVE_REDIS_URL: redis://redis:6379
    # Left empty, the admin token is generated: docker compose exec ctrserve cat /store/admin-token
    CTRSERVE_ADMIN_TOKEN: ${CTRSERVE_ADMIN_TOKEN:-}
    CTRSERVE_API_KEY: ${CTRSERVE_API_KEY:-}
    CTRSERVE_FEEDBACK_KEY: ${CTRSERVE_FEEDBACK_KEY:-}
    CTRSERVE_LOG_IMPRESSIONS: ${CTRSERVE_LOG_IMPRESSIONS:-false}
  volumes: ["store:/store"]
  depends_on: [redis]
  stop_grace_period: 30s
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:8000/readyz')"]
    interval: 10s
    start_period: 3m

services:
  ctrserve:
    <<: *server
    ports: ["127.0.0.1:8000:8000"]

  worker:
    <<: *locked-down
    build:
      context: .
      target: train
      args:
        PIP_OPTIONS: --extra-index-url https://download.pytorch.org/whl/cpu
    command: [worker, --starter]
    volumes: ["store:/store"]
    cpu_shares: 64 # Scoring comes first when the host is busy.
    healthcheck:
      test: [CMD-SHELL, "cd /store/locks && ! flock --nonblock job-workers true"]
      interval: 10s
      start_period: 3m

  redis:
    <<: *locked-down
    image: redis:7.2-alpine
    user: redis
    command: [redis-server, --maxmemory, 512mb, --maxmemory-policy, allkeys-lfu, --save, ""]
    mem_limit: 768m
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 10s

  replica:
    <<: *server
    profiles: [replicas]
    deploy: {replicas: 3}

  proxy:
    <<: *locked-down
    profiles: [replicas]
    image: nginxinc/nginx-unprivileged:1.28-alpine
    volumes: ["./deploy/nginx.conf:/etc/nginx/conf.d/default.conf:ro"]
    ports: ["127.0.0.1:8080:8080"]
    depends_on:
      replica: {condition: service_healthy, restart: true}

  prometheus:
    <<: *locked-down
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    volumes: ["./deploy/monitoring:/etc/prometheus:ro", "prometheus:/prometheus"]
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    <<: *locked-down
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    environment: # Read-only, with no account and so no default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/ctrserve.json
    volumes:
      - ./deploy/monitoring/datasource.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ./deploy/monitoring/dashboard.json:/etc/grafana/ctrserve.json:ro
      - grafana:/var/lib/grafana
    ports: ["127.0.0.1:3000:3000"]
    depends_on: [prometheus]

volumes:
  store:
  prometheus:
  grafana:
