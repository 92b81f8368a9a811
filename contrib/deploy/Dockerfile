FROM python:3.13-slim
WORKDIR /source
COPY pyproject.toml README.md ./
COPY jianmu_core jianmu_core
COPY plugins plugins
RUN pip install --no-cache-dir . plugins/store-postgres plugins/store-memory plugins/react \
    plugins/swarm plugins/model-openai plugins/model-anthropic plugins/otel
USER nobody
WORKDIR /project
CMD ["jianmu", "worker"]
