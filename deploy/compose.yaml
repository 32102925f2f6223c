# Two servers that share one database. docs/install.md says how to start them.
name: millpond

x-server: &server
  build: ..
  restart: unless-stopped
  stop_grace_period: 15s
  depends_on:
    database:
      condition: service_healthy
  environment:
    MILLPOND_POSTGRES: postgres://millpond@database/millpond
    PGPASSWORD: ${DATABASE_PASSWORD:?choose one}
    MILLPOND_USERS__ADMIN__ROLE: admin
    MILLPOND_USERS__ADMIN__TOKEN_HASHES: sha256:${TOKEN_SHA256:?the hash of the admin's token}

services:
  one:
    <<: *server
    ports: ["127.0.0.1:1337:1337", "127.0.0.1:61613:61613"]
  two:
    <<: *server
    ports: ["127.0.0.1:1338:1337", "127.0.0.1:61614:61613"]
  database:
    image: postgres:18
    restart: unless-stopped
    environment:
      POSTGRES_USER: millpond
      POSTGRES_PASSWORD: ${DATABASE_PASSWORD:?choose one}
    volumes: ["database:/var/lib/postgresql"]
    healthcheck:
      # The check uses TCP, since the temporary server that sets up a new database listens only on a Unix socket.
      test: ["CMD", "pg_isready", "--host", "127.0.0.1", "--username", "millpond"]
      interval: 2s
      retries: 30

volumes:
  database:
