# Temporal on PostgreSQL, its UI, Valkey, the web page, and two workers: `sessions` has the provider keys, `operations`
# the workspace. Settings come from your shell, or from a .env file beside this one. See docs/deployment.md.
name: dawam

x-unprivileged: &unprivileged
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-probe: &probe
  interval: 5s
  timeout: 3s
  retries: 5
  start_period: 60s

x-admin-tools: &admin-tools
  <<: *unprivileged
  image: temporalio/admin-tools:1.31.0
  user: temporal
  entrypoint: [sh, -euc]

x-worker: &worker
  <<: *unprivileged
  build: .
  restart: unless-stopped
  # Reaps the processes that commands leave behind.
  init: true
  # A worker takes up to 20 s to hand its work over.
  stop_grace_period: 30s
  depends_on:
    namespace: { condition: service_completed_successfully }
    # Sessions go on without it, so it need not be healthy.
    valkey: { condition: service_started }
  healthcheck:
    <<: *probe
    test: [CMD, curl, --fail, --silent, --noproxy, "*", --output, /dev/null, "http://127.0.0.1:8401/readyz"]

# A variable with no value is passed on only if you have set it.
x-worker-environment: &worker-environment
  TEMPORAL_ADDRESS: temporal:7233
  DAWAM_HOME: /state
  DAWAM_STORE: /store
  DAWAM_LIVE: redis://valkey:6379
  DAWAM_HEALTH_ADDRESS: 127.0.0.1:8401
  DAWAM_METRICS_ADDRESS: 0.0.0.0:9464
  DAWAM_ENCRYPTION_KEYS:
  DAWAM_TOOLS:
  DAWAM_HOOKS:
  DAWAM_STREAM_INTERVAL:
  DAWAM_WORKER_TIMEOUT:
  DAWAM_SHUTDOWN_TIMEOUT:
  OTEL_EXPORTER_OTLP_ENDPOINT:
  OTEL_EXPORTER_OTLP_TRACES_ENDPOINT:
  OTEL_EXPORTER_OTLP_HEADERS:
  OTEL_SERVICE_NAME:
  OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT:

services:
  postgres:
    <<: *unprivileged
    image: postgres:16.14-alpine
    user: postgres
    restart: unless-stopped
    environment:
      POSTGRES_USER: temporal
      POSTGRES_PASSWORD: &database-password ${POSTGRES_PASSWORD:-temporal}
    volumes: ["database:/var/lib/postgresql/data"]
    networks: [database]
    healthcheck:
      <<: *probe
      # Over TCP, since the server that first fills the volume answers on the socket and then goes away.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=temporal]

  # Creates or upgrades Temporal's tables, and exits. Each step is safe to repeat.
  schema:
    <<: *admin-tools
    depends_on:
      postgres: { condition: service_healthy }
    environment:
      SQL_PLUGIN: postgres12
      SQL_HOST: postgres
      SQL_PORT: "5432"
      SQL_USER: temporal
      PGPASSWORD: *database-password
    command:
      - |
        migrate() {
          temporal-sql-tool --db "$$1" create
          temporal-sql-tool --db "$$1" setup-schema -v 0.0
          temporal-sql-tool --db "$$1" update-schema -d "/etc/temporal/schema/postgresql/v12/$$2/versioned"
        }
        migrate temporal temporal
        migrate temporal_visibility visibility
    networks: [database]

  temporal:
    <<: *unprivileged
    image: temporalio/server:1.31.0
    user: temporal
    restart: unless-stopped
    depends_on:
      schema: { condition: service_completed_successfully }
    environment:
      DB: postgres12
      DB_PORT: "5432"
      POSTGRES_SEEDS: postgres
      POSTGRES_USER: temporal
      # The driver reads this as it is. POSTGRES_PWD is pasted into YAML and a URL, which a quote or a space breaks.
      PGPASSWORD: *database-password
      BIND_ON_IP: 0.0.0.0
      # All of its services are in this container, whose other addresses change when it is made again.
      TEMPORAL_BROADCAST_ADDRESS: 127.0.0.1
      DYNAMIC_CONFIG_FILE_PATH: /etc/temporal/dynamic.yaml
    configs:
      - { source: temporal, target: /etc/temporal/dynamic.yaml }
    networks: [database, default]
    ports: ["127.0.0.1:7233:7233"]
    healthcheck:
      <<: *probe
      test: [CMD, nc, -z, 127.0.0.1, "7233"]

  # Creates the namespace, which keeps closed runs for a century, and exits.
  namespace:
    <<: *admin-tools
    depends_on:
      temporal: { condition: service_healthy }
    environment:
      TEMPORAL_ADDRESS: temporal:7233
      TEMPORAL_NAMESPACE: default
    command:
      - |
        for attempt in $$(seq 30); do
          temporal operator namespace describe --namespace "$$TEMPORAL_NAMESPACE" && exit
          temporal operator namespace create --namespace "$$TEMPORAL_NAMESPACE" --retention 876000h || true
          sleep 2
        done
        exit 1

  ui:
    <<: *unprivileged
    image: temporalio/ui:2.49.1
    user: temporal
    restart: unless-stopped
    depends_on:
      temporal: { condition: service_healthy }
    environment:
      TEMPORAL_ADDRESS: temporal:7233
    ports: ["127.0.0.1:8233:8080"]
    healthcheck:
      <<: *probe
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8080/healthz"]

  # The live channel. What it holds is disposable, so it saves nothing.
  valkey:
    <<: *unprivileged
    image: valkey/valkey:9.1.0-alpine
    user: valkey
    restart: unless-stopped
    command: [valkey-server, --save, "", --maxmemory, 256mb, --maxmemory-policy, volatile-ttl]
    healthcheck:
      <<: *probe
      test: [CMD, valkey-cli, ping]

  sessions:
    <<: *worker
    command: worker --role sessions --task-queue dawam --operations-queue dawam-operations
    environment:
      <<: *worker-environment
      DAWAM_UI_URL: ${DAWAM_UI_URL:-http://127.0.0.1:8233}
      DAWAM_MODEL:
      DAWAM_FALLBACK_MODELS:
      DAWAM_SYSTEM_PROMPT:
      DAWAM_EFFORT:
      DAWAM_CONTEXT_WINDOW:
      DAWAM_MAX_OUTPUT_TOKENS:
      DAWAM_MAX_REQUESTS:
      DAWAM_MAX_TURNS:
      DAWAM_MAX_AGENTS:
      DAWAM_MAX_DEPTH:
      DAWAM_AGENT_MODELS:
      DAWAM_PRICES:
      DAWAM_RETRY_FOR:
      DAWAM_STALL_TIMEOUT:
      DAWAM_HOST_TIMEOUT:
      DAWAM_ROLLOVER_EVENTS:
      DAWAM_EXPOSE:
      DAWAM_ASK:
      DAWAM_DENY:
      DAWAM_ALLOW:
      ANTHROPIC_API_KEY:
      ANTHROPIC_BASE_URL:
      OPENAI_API_KEY:
      OPENAI_BASE_URL:
      DAWAM_CHAT_API_KEY:
      DAWAM_CHAT_BASE_URL:
      OPENROUTER_API_KEY:
      DAWAM_OPENROUTER_BASE_URL:
      OLLAMA_API_KEY:
      DAWAM_OLLAMA_BASE_URL:
      DEEPSEEK_API_KEY:
      DAWAM_DEEPSEEK_BASE_URL:
      GEMINI_API_KEY:
      DAWAM_GEMINI_BASE_URL:
      FIREWORKS_API_KEY:
      DAWAM_FIREWORKS_BASE_URL:
    volumes: ["sessions-state:/state", "store:/store"]

  operations:
    <<: *worker
    command: worker --role operations --task-queue dawam-operations --workspace /workspace
    environment:
      <<: *worker-environment
      DAWAM_MCP_CONFIG:
      DAWAM_MCP_TIMEOUT:
      DAWAM_MCP_CONNECTIONS:
      DAWAM_PASS_ENV:
      # This container is the boundary, since Docker's default profiles forbid the namespaces that the sandbox needs.
      # Commands cannot reach your files or provider keys, but can reach Temporal, Valkey and the store. To confine
      # them further, use the override in docs/deployment.md.
      DAWAM_SANDBOX: ${DAWAM_SANDBOX:-false}
      DAWAM_SANDBOX_NETWORK:
      DAWAM_SANDBOX_READ:
      DAWAM_SANDBOX_WRITE:
    volumes:
      - operations-state:/state
      - store:/store
      # To work on a folder of your own, set this to its absolute path. User 1000 must be able to write there.
      # Do not choose the folder that holds your .env: commands could read the keys.
      - ${DAWAM_WORKSPACE:-workspace}:/workspace

  # The page and the HTTP API. Without DAWAM_SERVE_TOKEN, `docker compose logs web` has a link with a random one.
  web:
    <<: *worker
    command: serve --host 0.0.0.0 --port 8400 --task-queue dawam ${DAWAM_CODEC_TOKEN:+--codec}
    environment:
      TEMPORAL_ADDRESS: temporal:7233
      DAWAM_STORE: /store
      DAWAM_LIVE: redis://valkey:6379
      DAWAM_UI_URL: ${DAWAM_UI_URL:-http://127.0.0.1:8233}
      DAWAM_ENCRYPTION_KEYS:
      DAWAM_STREAM_INTERVAL:
      DAWAM_SERVE_TOKEN:
      DAWAM_CODEC_TOKEN:
    volumes: ["store:/store"]
    ports: ["127.0.0.1:8400:8400"]
    healthcheck:
      <<: *probe
      test: [CMD, curl, --fail, --silent, --noproxy, "*", --output, /dev/null, "http://127.0.0.1:8400/readyz"]

configs:
  temporal:
    content: |
      history.transferProcessorMaxPollRPS: [{ value: 1000 }]
      system.enableActivityEagerExecution: [{ value: true }]
      history.maximumBufferedEventsBatch: [{ value: 10000 }]
      history.cacheNonUserContextLockTimeout: [{ value: 20s }]
      matching.enableFairness: [{ value: true }]
      matching.numTaskqueueReadPartitions: [{ value: 1, constraints: { taskQueueName: dawam@requests } }]
      matching.numTaskqueueWritePartitions: [{ value: 1, constraints: { taskQueueName: dawam@requests } }]
      frontend.enableServerVersionCheck: [{ value: false }]

networks:
  database: { internal: true }

volumes:
  database:
  store:
  sessions-state:
  operations-state:
  workspace:
