# PostgreSQL, three workers and Jaeger. This file has not been run: see docs/deployment.md.
services:
  postgres:
    image: postgres:15
    environment:
      POSTGRES_USER: jianmu
      POSTGRES_PASSWORD: ${PGPASSWORD:?Set PGPASSWORD to a password for the database}
    volumes: [database:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, jianmu]
      interval: 2s
      retries: 30
    restart: unless-stopped

  worker:
    build: {context: ../.., dockerfile: contrib/deploy/Dockerfile}
    command: [jianmu, worker, --health, "8080"]
    environment:
      JIANMU_STORE: postgresql://jianmu@postgres/jianmu
      PGPASSWORD: ${PGPASSWORD}
      OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4318
    volumes: ["${PROJECT:-./project}:/project:ro"]
    depends_on:
      postgres: {condition: service_healthy}
      jaeger: {condition: service_started}
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request; urllib.request.urlopen("http://127.0.0.1:8080/health")
      interval: 10s
      timeout: 5s
    # Longer than close_timeout, for which a worker waits for effects in flight.
    stop_grace_period: 20s
    init: true
    restart: unless-stopped
    deploy: {replicas: 3}

  jaeger:
    image: cr.jaegertracing.io/jaegertracing/jaeger:2.15.0
    ports: ["127.0.0.1:16686:16686"]

volumes:
  database:
