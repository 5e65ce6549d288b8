# From the repository's root: docker build -f deploy/Dockerfile .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --package hatchway && make guest

FROM debian:bookworm-slim
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /source/target/release/hatchway /source/target/guest/hatchway-guest /usr/bin/
USER 65532:65532
ENTRYPOINT ["hatchway"]
