FROM rust:1.95-slim-bookworm AS build
WORKDIR /source
COPY . .
RUN CARGO_PROFILE_RELEASE_STRIP=true cargo build --release --locked --package millpond-cli && mkdir /data

FROM debian:bookworm-slim
# For verifying a database's certificate.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /source/target/release/millpond /usr/local/bin/
COPY --from=build --chown=10001:10001 /data /data
USER 10001:10001
# The queues go to millpond-data there, unless MILLPOND_POSTGRES is set.
WORKDIR /data
VOLUME /data
ENV MILLPOND_HTTP=0.0.0.0:1337
ENV MILLPOND_STOMP=0.0.0.0:61613
EXPOSE 1337 61613
# Bash can speak enough HTTP, which saves installing a client.
HEALTHCHECK --interval=10s --start-period=1m CMD ["bash", "-c", "exec 3<>/dev/tcp/127.0.0.1/1337 && printf 'GET /healthz HTTP/1.0\\r\\nHost: localhost\\r\\n\\r\\n' >&3 && read -r _ status _ <&3 && [[ $status == 200 ]]"]
ENTRYPOINT ["millpond"]
CMD ["serve"]
