-- Version 2 of the schema.
--
-- Each statement of a broker names the view `serves_N` of its own version. So the views say which brokers the schema
-- works with, and the highest is the schema's version. Unlike rows, views are in a dump of the schema alone. A
-- migration drops the view of each version whose brokers would then go wrong.
create view serves_2 as select 2 as version;

-- `extra` has optional fields, by name. Most rows have none, and a null takes no room.
alter table messages add column extra jsonb;
alter table inbox add column extra jsonb;
alter table events add column extra jsonb;

-- From this version on, `messages.has_lapsed` is true after any attempt that ended with no answer from its worker, such
-- as by a dropped connection.

-- The token of a lease that has lapsed, but can still be settled late. The lease's other columns keep their values.
alter table messages add column lapsed_token bigint;
-- For a message that SQL sent to a queue with a schema: the serial number of the schema version that a broker has to
-- check it against. The number is negated once the message has failed that check.
alter table messages add column schema_serial bigint;
-- `wait_length` is the length of a scheduled message's delay or backoff. `first_end` is when the message's wait or
-- lease was to end before it was rewound (see `rewind.sql`). For a finished message whose retention has been rewound,
-- `first_end` is when the message finished.
alter table messages add column wait_length bigint, add column first_end bigint;
alter type _message add attribute has_lapsed boolean, add attribute schema_serial bigint,
    add attribute timeout bigint, add attribute has_concurrency boolean;

-- A statement that has looked up version 1's `_receive` may enter it only after the migration, when its rows no longer
-- fit the type `_message`. So the old function is made to pass the call on to the new one.
do $$ begin
    if current_setting('millpond.from_version') = '1' then
        create or replace function _receive(queue text, creates boolean, wanted bigint, length bigint,
            firsts integer[], workers text[], is_broker boolean) returns setof _message language plpgsql as
        'begin return query select * from _receive(queue, creates, wanted, length, firsts, workers, is_broker, null); end';
        comment on function _receive(text, boolean, bigint, bigint, integer[], text[], boolean) is 'superseded';
    end if;
end $$;

-- `fingerprint` tells the request that was answered from another request with the same idempotency key.
alter table answers add column fingerprint text,
    -- The `ends_at` that the answer had before its retention was rewound.
    add column first_end bigint;

-- Version 1's `_call_` functions name their lock timeout `patience`, and `create or replace` cannot rename an argument.
-- So they are superseded as in `seal.sql`: running statements finish in them, and `clear.sql` drops them. The mark has
-- to be set here, or `seal.sql` would take a renamed function for one that has just been written.
do $$
declare
    earlier record;
begin
    for earlier in
        select oid::regprocedure::text signature, '_superseded_' || oid as new_name from pg_proc
        where pronamespace = 'millpond'::regnamespace and proname like '\_call\_%' and proargnames[1] = 'patience'
    loop
        execute format('comment on function %s is %L', earlier.signature, 'superseded');
        execute format('alter function %s rename to %I', earlier.signature, earlier.new_name);
    end loop;
end $$;

-- `_call_vitals` returns more columns than in version 1, and `create or replace` cannot change a result.
drop function if exists _call_vitals;

-- When a broker was last heard from, and when one came back after an outage (see `late.sql`). A crash of the database
-- empties the table, which counts as an outage too.
create unlogged table pulse (
    is_the_only_row boolean primary key default true check (is_the_only_row),
    at bigint not null,
    resumed_at bigint not null
);

-- A recent value of the sequence `tickets`. Logical replication copies this row but not the sequence, so the row shows
-- when the sequence has fallen behind.
create table ticket_mark (
    is_the_only_row boolean primary key default true check (is_the_only_row),
    ticket bigint not null
);

-- The latest time that a writer has seen, to within a second. If that lies in the future, the clock has stepped back.
-- It is a sequence because writers can set one without waiting for each other.
create sequence clock_mark;

alter table policy add column max_schedules bigint not null default 100000,
    add column max_schema_versions bigint not null default 10000;

-- The time at which a schedule's next run was worked out. Brokers review a schedule whose `planned_at` is far ahead of
-- the clock. The default is the end of time, so they review each existing schedule once.
alter table schedules add column planned_at bigint not null default 281474976710655;
create index schedules_by_planning on schedules (planned_at);

-- Version 1 always dropped unread messages. A topic keeps doing so if its `retain_for` is not the default.
alter table policy add column drop_unread boolean not null default false;
alter table topics add column drop_unread boolean not null default false,
    -- When an import last brought messages.
    add column imported_at bigint;
update topics set drop_unread = true where retain_for is distinct from 604800000;

-- The offset, time and `end_byte` of a message that has been removed, like all before it. Scans start after it, and so
-- pass few entries of removed messages, even while an open transaction keeps those from being vacuumed.
alter table topics add column removed_number bigint not null default -1, add column removed_at bigint not null default -1,
    add column removed_byte bigint not null default -1;

-- While a topic's `last_created_at` is far ahead of the clock, its messages also get the time that the clock shows.
-- `rewound_from` and `rewound_since` are the offset and the time of the first such message, and `rewound_at` is the
-- time of the latest.
alter table topics add column rewound_from bigint, add column rewound_since bigint, add column rewound_at bigint;
-- A message's `rewound_at` is that of its topic when it was published, and is what a seek by time searches. A message
-- has a `shown_at` only if the clock has stepped far back from `rewound_at` too.
alter table events add column rewound_at bigint, add column shown_at bigint;

alter table groups add column max_attempts bigint,
    add column backoff_min bigint not null default 0,
    add column backoff_max bigint not null default 3000,
    -- Null stands for the default dead-letter queue.
    add column dead_letter_queue text,
    -- How many messages the group has missed, and how many of those no poll has reported yet.
    add column skipped bigint not null default 0,
    add column unreported bigint not null default 0,
    -- The offset after the highest that the group has finished, and after the highest that has blocked later ones.
    add column finished_end bigint not null default 0,
    add column held_end bigint not null default 0;
alter table outstanding add column attempts integer not null default 1,
    add column holds_back boolean not null default false,
    add column last_error text,
    add column wait_length bigint,
    add column first_end bigint;
alter type _event add attribute attempt integer;

-- Servers of version 1 name no `serves_N` view. Their `/readyz` names this table, so renaming it makes that fail.
alter table uncreated rename to uncreated_queues;
-- From this version on, it has every queue that a transaction has used first and has yet to create: see `creating.sql`.
alter table uncreated_queues add column id bigint;
update uncreated_queues set id = ('x' || encode(substring(sha256(convert_to(name, 'UTF8')) for 8), 'hex'))::bit(64)::bigint;
create index uncreated_queues_by_name on uncreated_queues (name);

-- These are to topics and schedules what `creations` is to queues.
create sequence topic_creations;
create sequence schedule_creations;
do $$ begin
    perform setval('topic_creations', count(*) + 1) from topics;
    perform setval('schedule_creations', count(*) + 1) from schedules;
end $$;

-- The ticket and the time below which a transaction writes nothing: see `pins.sql`.
create type pin as (xid xid8, ticket bigint, at bigint);

-- Floors can have passed the pins of the transactions that they have `ignored`. `lines` has, by key, the place from which
-- a busy key's line can be scanned. A topic's inbox has floors too. The newest row of a queue's latest scan counts.
alter table floors add column ignored pin[], add column lines jsonb,
    drop constraint floors_pkey, add primary key (queue_id, scanned_at, serial);
-- A compressed value would be expanded again for each key that is looked up in it.
alter table floors alter column lines set storage external;
alter table topics drop column inbox_floor;

-- The keys whose notes follow that of `key`, and share its row.
alter table turns add column later_keys text[];

-- What a transaction has added to a queue's counts, or just that it has changed the queue or topic with this `id`: see
-- `changes.sql`.
create table changes (
    xid xid8 not null default pg_current_xact_id(),
    id bigint not null,
    scheduled integer not null default 0,
    ready integer not null default 0,
    leased integer not null default 0,
    dead integer not null default 0
);
create index changes_by_transaction on changes (xid);

-- Each row of `changes` is from the transaction `first` or a later one, or else from one of those that were `open`.
create table change_mark (
    is_the_only_row boolean primary key default true check (is_the_only_row),
    first xid8 not null,
    open xid8[] not null,
    -- When maintenance last took changes or visited anything, and when it last looked for changes without this mark.
    at bigint not null,
    swept_at bigint not null,
    -- What maintenance saw when it last took changes.
    snapshot pg_snapshot
) with (fillfactor = 50);

-- The `ids` in the changes of each transaction that was open at a mark and has lately ended, or null if they are not known.
-- Those that rolled back have none, and maintenance's own transactions are here too.
create table late_commits (xid xid8 primary key, at bigint not null, ids bigint[]);

-- The sums of the changes that maintenance has taken: see `counts.sql`. They lack what a queue held before this version,
-- until it `is_counted`.
create table tallies (
    queue_id bigint primary key,
    scheduled bigint not null,
    ready bigint not null,
    leased bigint not null,
    dead bigint not null,
    recount_at bigint not null,
    is_counted boolean not null
) with (fillfactor = 50);
create index tallies_by_time on tallies (recount_at);
insert into tallies select id, 0, 0, 0, 0, 0, false from (select id from queues union select id from uncreated_queues) q;
drop table sizes;

-- When maintenance next visits the queue and the topic with this `id`: see `maintain.sql`. A topic `is_overdue` if it
-- keeps messages past their retention for a group.
create table agenda (
    id bigint primary key,
    due_at bigint not null,
    has_changed boolean not null default true,
    is_overdue boolean not null default false
);
create index agenda_by_time on agenda (due_at);
create index agenda_overdue on agenda (is_overdue) where is_overdue;
insert into agenda select id, 0 from queues union select id, 0 from topics;

-- Extensions of leases whose rows other transactions had locked: see `locked.sql`.
create table postponed_extensions (
    queue_id bigint,
    identity uuid,
    ticket bigint,
    token bigint not null,
    at bigint not null,
    lease_length bigint,
    progress text,
    primary key (queue_id, identity, ticket)
);

-- A queue from before this version goes on keeping no finished jobs, as its user knows it.
alter table queues add column keep_results bigint default 86400000, add column keep_last bigint default 0,
    add column dead_letter_queue text;
alter table queues alter column keep_last set default 1000;
alter table defaults add column keep_results bigint default 86400000, add column keep_last bigint default 1000,
    add column dead_letter_queue text;

alter table queues add column delay bigint not null default 0, add column ttl bigint, add column key_share bigint;
alter table defaults add column delay bigint not null default 0, add column ttl bigint, add column key_share bigint;

-- `timeout` overrides the queue's, with -1 for no limit. `story` has the attempts that have failed. An attempt that is
-- running, or that its job was acked or canceled in, is in the lease's columns instead. `progress` and `result` are JSON
-- as it was written. A `result` of `null` says that somebody has waited for the job's end.
--
-- A message's `extra` can have:
--   backoff               its own shortest and longest wait
--   bundle, position      its row in `members`; and `dead_letter`, once it has moved to a dead-letter queue
--   after, follower       its rows in `followers`; also `after_any`, and its own `delay`, which ends at `not_before`
--   following             `waiting` until its bundles let it go, or `forgiving` if it waits again after a redrive
--   since                 when the first of the jobs that it replaced was sent, if it has a row in `replaceable`
--   replaced_by, moved_to what has become of it
--   first_sent            on the mark of a deduplication key, the id of its message: see `dedupe_keys.sql`
alter table messages add column timeout bigint, add column story jsonb, add column progress text, add column result text;
alter type _message add attribute extra text, add attribute story text, add attribute progress text,
    add attribute result text;

-- When the queue's `ttl` began to count for a message, if its `expires_at` comes from that.
alter table messages add column ttl_from bigint;
-- Whether a delivery has made room for another message with its key, under a `key_share`.
alter type _message add attribute makes_room boolean;

-- How far a queue's finished jobs have been sorted out: see `keeping.sql`. Each mark is a time and a ticket.
create table keeping (
    queue_id bigint primary key,
    recent_from bigint[] not null,
    plain_from bigint[] not null,
    -- There is nothing to do until `due_at`, or until a job finishes after the one at `newest`.
    newest bigint[],
    due_at bigint
) with (fillfactor = 50);

-- Jobs that were acked together, and that only `keep_last` keeps: see `packs.sql`. `at` and `ticket` are those of the last
-- job. Since `jobs` has the type of `messages`, a column that is added to that table can have no default.
create table packs (
    queue_id bigint,
    at bigint,
    ticket bigint,
    count integer not null,
    bytes bigint not null,
    jobs messages[] not null,
    primary key (queue_id, at, ticket)
) with (toast.autovacuum_vacuum_cost_delay = 1, toast.vacuum_truncate = false);
-- Most packs are deleted unread within a second, so compressing them would be wasted.
alter table packs alter column jobs set storage external;

-- The jobs in those packs that newer packs have not pushed out, unless a later job has been sent with the same id. 16 MiB
-- is the core's `KEEP_LAST_BYTES`.
create view _packed_jobs as
select * from (
    select q.id queue_id, q.name queue, unnest(p.jobs) job from queues q, lateral (
        select jobs, sum(count) over newer - count <= q.keep_last and sum(bytes) over newer - bytes <= 16777216 is_recent
        from packs where queue_id = q.id window newer as (order by at desc, ticket desc)
        order by at desc, ticket desc limit q.keep_last + 1
    ) p where p.is_recent
) packed
where not exists (select from messages where identity = (packed.job).identity and queue_id = packed.queue_id offset 0);

-- The jobs that were sent with `replace`, and have not ended.
create table replaceable (queue_id bigint not null, subject uuid not null, identity uuid not null);
create index replaceable_by_subject on replaceable (queue_id, subject);

-- The heads of bundles: see `bundles.sql`. A sender adds one when the bundle has none that says what it would say.
create table bundles (
    name text collate "C" not null,
    generation bigint not null,
    -- The rows of this name whose generations are no higher than this belong to bundles that are gone.
    replaces bigint not null,
    queue text collate "C" not null,
    is_followed boolean not null,
    is_importing boolean not null default false,
    at bigint not null
);
create index bundles_by_name on bundles (name);

-- `state` is open, dead, done or lost. `queue` and `id` are those of the send, and `job_queue` and `identity` say where
-- the job is now.
create table members (
    name text collate "C",
    position bigint,
    generation bigint not null,
    identity uuid,
    state text collate "C" not null,
    queue text not null,
    id text not null,
    job_queue text,
    result text,
    primary key (name, position)
);
create index members_by_state on members (state, name, generation, position) where state <> 'done';

-- A row for each bundle of each follower that is not done or canceled. While the bundle holds the follower, `state` is
-- what the follower demands of it: all_done, none_dead or all_ended. Otherwise it is open or dead.
create table followers (
    ticket bigint,
    name text collate "C",
    generation bigint not null,
    identity uuid not null,
    state text collate "C" not null,
    queue text not null,
    -- The follower's own row in `members`, until its bundles let it go.
    own_bundle text collate "C",
    own_position bigint,
    primary key (ticket, name)
);
create index followers_by_state on followers (state, name, generation, ticket);
create index followers_as_members on followers (name) where own_bundle is not null;

-- Notes that a bundle has changed. `adds_wait` is true if it has got a member that follows other bundles.
create table bundle_notes (
    ticket bigint primary key,
    at bigint not null,
    adds_wait boolean not null,
    name text collate "C" not null
);

-- The bundles whose jobs had all ended when they were last reviewed, and when that was.
create table bundle_ends (name text collate "C" primary key, at bigint);
create index bundle_ends_by_time on bundle_ends (at) where at is not null;

do $$
declare
    name text;
begin
    -- The reasons are those of version 1's tables.
    alter table replaceable replica identity full;
    alter table bundles replica identity full;
    alter table changes replica identity full;
    foreach name in array array['packs', 'replaceable', 'bundles', 'members', 'followers', 'bundle_notes', 'changes',
        'late_commits', 'agenda', 'events', 'topics', 'groups', 'schedules'] loop
        execute format(
            'alter table %I set (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000,
                autovacuum_vacuum_cost_delay = 1, vacuum_index_cleanup = on, vacuum_truncate = false)',
            name);
    end loop;
    -- Long bodies are stored in a second table, which has settings of its own.
    foreach name in array array['messages', 'inbox', 'events'] loop
        execute format('alter table %I set (toast.autovacuum_vacuum_scale_factor = 0.02,
            toast.autovacuum_vacuum_cost_delay = 1, toast.vacuum_truncate = false)', name);
    end loop;
end $$;

-- These views call no function of millpond's, since functions are written again, and a reader may lack the right to them.
create view _jobs as
select m.of_queue queue_id, m.identity, m.queue, coalesce(m.chosen_id, m.identity::text) id, m.shown_state state,
    case when m.is_text then convert_from(m.body, 'UTF8') end body, m.body body_bytes, m.content_type,
    coalesce(m.headers, '{}')::json headers, m.key::text collate "default" as key, m.priority, m.attempts attempt,
    m.extra ->> 'bundle' bundle, to_timestamp(m.created_at / 1000.0::float8) created_at,
    case when m.state = 'scheduled' then to_timestamp(nullif(m.at, 281474976710655) / 1000.0::float8) end deliver_at,
    to_timestamp(shown.finished_at / 1000.0::float8) finished_at, m.last_error, m.progress::json progress,
    nullif(m.result, 'null')::json result, (
        select coalesce(jsonb_agg(attempt || jsonb_build_object(
            'started_at', to_timestamp((attempt ->> 'started_at')::float8 / 1000),
            'ended_at', to_timestamp((attempt ->> 'ended_at')::float8 / 1000)) order by n), '[]')
        from jsonb_array_elements(coalesce(m.story, '[]') || case
            when m.leased_at is null or m.state not in ('leased', 'done', 'canceled') then '[]'::jsonb
            else jsonb_build_array(jsonb_build_object('attempt', m.attempts, 'worker', m.worker,
                'started_at', m.leased_at, 'ended_at', shown.finished_at, 'outcome', nullif(m.shown_state, 'leased'),
                'error', null))
        end) with ordinality listed(attempt, n)
    ) attempts
from (
    -- Each branch has its own `queue` and `shown_state`, so that a filter on either leaves other packs unread.
    select q.id of_queue, q.name::text collate "default" queue,
        case when m.state = 'held' then 'ready' else m.state::text end shown_state, m.*
    from messages m join (
        select id, name from queues
        union all
        select distinct id, name collate "C" from uncreated_queues u where not exists (select from queues where id = u.id)
    ) q on q.id = m.queue_id
    union all
    select queue_id, queue::text collate "default", 'done', (job).* from _packed_jobs
) m, lateral (select case when m.state >= 'dead' then coalesce(m.first_end, m.at) end finished_at) shown
where m.state <> 'remembered';

create view jobs as
select queue, id, state, body, body_bytes, content_type, headers, key, priority, attempt, bundle, created_at, deliver_at,
    finished_at, last_error, progress, result, attempts
from _jobs;
