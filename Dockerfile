ARG BASE=python:3.13.13-slim-trixie

FROM ${BASE} AS build
COPY . /source
# An environment of its own, so that the `python` and `pip` of a model's commands are not the worker's.
RUN python -m venv /opt/dawam && /opt/dawam/bin/pip install --no-cache-dir "/source[mcp,otel,redis,s3,serve]"

FROM ${BASE}
# Add here whatever else the model's commands and your MCP servers need.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap curl git procps ripgrep \
    && rm -rf /var/lib/apt/lists/*
# A new volume takes the owner and mode of the folder that it covers.
RUN useradd --create-home --uid 1000 --user-group dawam \
    && install -d -o dawam -g dawam -m 700 /state /store /workspace
COPY --from=build /opt/dawam /opt/dawam
RUN ln -s /opt/dawam/bin/dawam /usr/local/bin/dawam

USER 1000:1000
ENV DAWAM_HOME=/state
WORKDIR /workspace
ENTRYPOINT ["dawam"]
CMD ["--help"]
