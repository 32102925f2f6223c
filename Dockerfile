# Builds an image that runs `millpond serve`. docs/install.md says how to use it.
FROM rust:1.95-slim-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --profile dist --config profile.dist.package.millpond-cli.strip=true --locked --package millpond-cli && mkdir /data

FROM debian:bookworm-slim
# The root certificates are needed to verify a database's TLS certificate.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /source/target/dist/millpond /usr/local/bin/
COPY --from=build --chown=10001:10001 /data /data
USER 10001:10001
# The queues are stored in /data/millpond-data, unless MILLPOND_POSTGRES is set.
WORKDIR /data
VOLUME /data
ENV MILLPOND_HTTP=0.0.0.0:1337
ENV MILLPOND_STOMP=0.0.0.0:61613
EXPOSE 1337 61613
# The health check makes its request with bash, so that the image needs no HTTP client.
HEALTHCHECK --interval=10s --start-period=1m CMD ["bash", "-c", "exec 3<>/dev/tcp/127.0.0.1/1337 && printf 'GET /healthz HTTP/1.0\\r\\nHost: localhost\\r\\n\\r\\n' >&3 && read -r _ status _ <&3 && [[ $status == 200 ]]"]
ENTRYPOINT ["millpond"]
CMD ["serve"]
