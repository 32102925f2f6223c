-- Times and durations are milliseconds, by the database's clock. In settings, null is no limit.
--
-- A queue's tables swing between empty and huge while plans stay cached, so no plan is left to
-- statistics. Each index is partial on a column that only its own queries test, rows are changed by
-- `ctid`, and `migrating/seal.sql` turns off the scans that read a whole table or index.

create table version (version integer primary key);

create table policy (
    is_the_only_row boolean primary key default true check (is_the_only_row),
    allowed_queues text[],
    max_message_size bigint not null default 1048576,
    retain_for bigint default 604800000,
    retain_bytes bigint,
    max_queues bigint not null default 100000,
    max_topics bigint not null default 10000,
    max_groups bigint not null default 1000
);
insert into policy default values;

-- No less than the number of queues, so that they need counting only near `max_queues`.
create sequence creations;

-- An id is a hash of the name, so a sender never waits for another transaction to create a queue.
create table queues (
    id bigint not null unique,
    name text collate "C" primary key,
    revision bigint not null default 0,
    paused boolean not null default false,
    lease bigint default 30000,
    timeout bigint,
    max_attempts bigint default 20,
    backoff_min bigint not null default 1000,
    backoff_max bigint not null default 3600000,
    dedupe_window bigint not null default 600000,
    keep_finished bigint default 0,
    keep_dead bigint,
    max_messages bigint,
    concurrency bigint,
    key_concurrency bigint default 1,
    rate_limit bigint,
    rate_per bigint,
    key_rate_limit bigint,
    key_rate_per bigint,
    schema text,
    labels text not null default '{}'
);

-- Queues that were used while another transaction was creating them. It may have rolled back.
create table uncreated (name text not null);

-- What the queue of that name starts with. The empty name stands for all others.
create table defaults (like queues including defaults, primary key (name));
insert into defaults (id, name) values (0, '');

-- `held` is ready, but waits for its turn within its key. Of a `remembered` one only the id is left.
create type state as enum
    ('ready', 'held', 'leased', 'scheduled', 'dead', 'done', 'canceled', 'remembered');

-- Orders messages. It has to hand out its numbers in order, so it caches none.
create sequence tickets cache 1;
do $$ begin perform nextval('tickets'); end $$;

-- A body of over 2 KB is stored out of line, so a lease rewrites only a small one.
create table messages (
    queue_id bigint not null,
    ticket bigint not null,
    -- While ready: twice its priority, negated, and one less if it was released.
    lane bigint,
    -- Otherwise: when it falls due, was held, loses its lease, or was finished.
    at bigint,
    -- In its key's line, from when it first fell due until it is finished.
    place bigint,
    created_at bigint not null,
    expires_at bigint,
    -- These two override the queue's settings, with -1 for no limit.
    max_attempts bigint,
    lease bigint,
    leased_at bigint,
    lease_length bigint,
    token bigint,
    -- A generated id itself, or the hash of a chosen one.
    identity uuid,
    state state not null,
    remembered_as state,
    priority integer not null,
    attempts integer not null default 0,
    extensions integer not null default 0,
    has_lapsed boolean not null default false,
    was_released boolean not null default false,
    is_text boolean not null,
    chosen_id text,
    key text collate "C",
    worker text,
    last_error text,
    content_type text,
    -- As text, since jsonb cannot hold a NUL.
    headers text,
    body bytea,
    -- When it last fell due, if that was not when it was sent.
    ready_at bigint
);
create unique index messages_by_id on messages (identity, queue_id) where identity is not null;
create index messages_ready on messages (queue_id, lane, ticket) where lane is not null;
create index messages_by_time on messages (queue_id, state, at, ticket) where at is not null;
create index messages_expiring on messages (queue_id, expires_at)
    where expires_at is not null and state < 'dead' and state <> 'leased';
create index messages_in_line on messages (queue_id, key, place)
    where place is not null and state <> 'held';
create index messages_held on messages (queue_id, key, place)
    where place is not null and state = 'held';

-- Notes that a key's first held message may have its turn, from `at` on.
create table turns (queue_id bigint not null, at bigint not null, ticket bigint not null, key text not null);
create index turns_by_time on turns (queue_id, at, ticket);

-- The sliding log of a queue's rate, where the key is empty, or of a key's. `total` is a running sum.
create table deliveries (
    queue_id bigint not null,
    at bigint,
    ends_at bigint,
    count bigint not null,
    total bigint not null,
    key text collate "C" not null
);
create index deliveries_by_key on deliveries (queue_id, key, at, total) where at is not null;
create index deliveries_by_end on deliveries (ends_at) where ends_at is not null;

-- Where scans can start: see `floors.sql`. A queue's newest row counts.
create table floors (
    queue_id bigint not null,
    serial bigint not null,
    scanned_at bigint not null,
    at bigint not null,
    -- In order. The first is before all lanes, with no floor.
    lanes bigint[] not null,
    tickets bigint[] not null,
    primary key (queue_id, serial)
);

-- For `max_messages`: how many unfinished messages a queue had when `ticket` was the last.
create table sizes (queue_id bigint primary key, unfinished bigint not null, ticket bigint not null);

-- What commits with a token were answered, as JSON.
create table answers (token text collate "C" primary key, ends_at bigint not null, sent text not null);
create index answers_by_end on answers (ends_at);

create table schemas (
    name text collate "C" not null,
    version integer not null,
    serial bigint not null default nextval('tickets'),
    created_at bigint not null,
    json text not null,
    primary key (name, version)
);

-- The plan and the progress are JSON that only a broker reads.
create table schedules (
    name text collate "C" primary key,
    revision bigint not null,
    due_at bigint,
    plan text not null,
    progress text not null
);
create index schedules_by_time on schedules (due_at) where due_at is not null;

create table topics (
    id bigint not null unique,
    name text collate "C" primary key,
    retain_for bigint,
    retain_bytes bigint,
    end_offset bigint not null default 0,
    end_byte bigint not null default 0,
    last_created_at bigint not null default 0,
    inbox_floor bigint not null default 0
) with (fillfactor = 50);

-- What SQL has published. It gets its offset after it commits, so no reader ever passes it.
create table inbox (
    topic_id bigint not null,
    ticket bigint not null,
    topic text not null,
    content_type text,
    headers text,
    body bytea not null,
    primary key (topic_id, ticket)
);

create table events (
    topic_id bigint not null,
    number bigint,
    created_at bigint,
    end_byte bigint,
    content_type text,
    headers text,
    body bytea not null
);
create unique index events_by_number on events (topic_id, number) where number is not null;
create index events_by_time on events (topic_id, created_at, (number + 0)) where created_at is not null;
create index events_by_size on events (topic_id, end_byte) where end_byte is not null;

create table groups (
    topic_id bigint not null,
    name text collate "C" not null,
    -- The lowest offset that has not been delivered.
    next_number bigint not null,
    outstanding integer not null default 0,
    -- Receipts carry it, and a seek changes it.
    epoch bigint not null,
    primary key (topic_id, name)
) with (fillfactor = 50);

-- A group's messages that were delivered and not acked. A nacked one has no token.
create table outstanding (
    epoch bigint not null,
    number bigint,
    due_at bigint,
    token bigint,
    lease_length bigint
);
create unique index outstanding_by_number on outstanding (epoch, number) where number is not null;
create index outstanding_by_time on outstanding (epoch, due_at) where due_at is not null;

-- Replies are not durable, so a crash may empty this.
create unlogged table replies (
    key text collate "C" not null,
    ticket bigint not null,
    created_at bigint not null,
    content_type text,
    headers text,
    body bytea not null,
    primary key (key, ticket)
);

do $$
declare
    name text;
begin
    -- Without a primary key, a database that publishes all its tables would refuse to change these.
    foreach name in array array['uncreated', 'messages', 'turns', 'deliveries', 'events', 'outstanding'] loop
        execute format('alter table %I replica identity full', name);
    end loop;
    -- Truncating takes a lock that would stop every worker.
    foreach name in array array['messages', 'turns', 'deliveries', 'floors', 'inbox', 'outstanding', 'replies',
        'answers'] loop
        execute format(
            'alter table %I set (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000,
                autovacuum_vacuum_cost_delay = 1, vacuum_index_cleanup = on, vacuum_truncate = false)',
            name);
    end loop;
end $$;

-- A message as a broker reads it. Applications are compiled against it, so columns can only be added at the end.
create type _message as (
    id text, state text, body bytea, is_text boolean, content_type text, headers text,
    priority integer, key text, attempts integer, max_attempts bigint, lease bigint,
    created_at bigint, at bigint, expires_at bigint, last_error text, worker text, leased_at bigint,
    extensions integer, was_released boolean, receipt text, waited bigint
);

-- A poll or a read gives rows of this. The first has no body: its `number` is the offset to go on
-- from, and its `created_at` how many were skipped.
create type _event as (number bigint, created_at bigint, content_type text, headers text, body bytea, receipt text);
