# The official Postgres image, with the extension installed, preloaded and created.
ARG PG=17

FROM rust:1.100-bookworm AS rust

FROM postgres:${PG}-bookworm AS build
COPY --from=rust /usr/local/cargo /usr/local/cargo
COPY --from=rust /usr/local/rustup /usr/local/rustup
ENV CARGO_HOME=/usr/local/cargo RUSTUP_HOME=/usr/local/rustup PATH=/usr/local/cargo/bin:$PATH
RUN apt-get update && apt-get install -y --no-install-recommends make
WORKDIR /src
COPY . .
RUN make package PG="$PG_MAJOR" DIST=/dist

FROM postgres:${PG}-bookworm
# New clusters copy the sample configuration, so the setting holds whatever command starts the server.
RUN --mount=from=build,source=/dist,target=/dist \
    apt-get update && apt-get install -y --no-install-recommends /dist/*.deb && rm -rf /var/lib/apt/lists/* \
    && echo "shared_preload_libraries = 'nuthatch'" >> "/usr/share/postgresql/$PG_MAJOR/postgresql.conf.sample" \
    && echo 'CREATE EXTENSION nuthatch;' > /docker-entrypoint-initdb.d/00-nuthatch.sql
COPY examples /srv/nests
