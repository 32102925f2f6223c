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
