# From the top of the checkout: docker build --file deploy/Dockerfile --tag localhost/weir:0.1.0 .

# Both stages are of one Debian release, so that the binary finds the C library that it was linked with.
ARG BUILD_BASE=docker.io/library/rust:1.95-slim-bookworm
ARG RUN_BASE=docker.io/library/debian:bookworm-slim

FROM $BUILD_BASE AS build
# `dev` and `release` compile sooner, and give a larger binary.
ARG PROFILE=dist
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/target \
    cargo build --profile "$PROFILE" --locked --package weir \
    && if [ "$PROFILE" = dev ]; then cp target/debug/weir /weir; else cp "target/$PROFILE/weir" /weir; fi

# The agent's pod needs a shell and `chown`, so this is not distroless.
FROM $RUN_BASE
# A new named volume takes its owner from the directory that it is mounted on.
RUN groupadd --gid 65532 weir \
    && useradd --uid 65532 --gid weir --no-log-init --home-dir /var/lib/weir --shell /usr/sbin/nologin weir \
    && install --directory --owner weir --group weir /var/lib/weir /srv/weir
# For sources and sinks that trust the public authorities.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /weir /usr/local/bin/weir
COPY LICENSE /usr/share/doc/weir/
# As a number, so that a kubelet can tell that it is not root.
USER 65532:65532
WORKDIR /var/lib/weir
ENTRYPOINT ["weir"]
CMD ["--help"]
