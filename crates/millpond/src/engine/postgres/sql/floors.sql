-- Floors, which say where a queue's index scans can start.
--
-- An index keeps the entries of finished messages until a vacuum, and keeps them all while an old snapshot is open. So
-- scans start at a floor, below which nothing waits and nothing ever will. A queue has one floor that is a time, and
-- one that is a ticket (a sequence number) for each lane (a priority). The lines of its busy keys get one too.
--
-- A transaction that commits late could add a row below a floor. `pins.sql` prevents that.

-- Returns the `lanes` of a queue without floors: one entry below every lane, so that one scan covers them all.
create or replace function _all_lanes() returns bigint[] language sql immutable return '{-4294967296}'::bigint[];

-- Returns whether stored floors can be used. A row could lie below them if it was changed by hand, imported, or sent by
-- version 1's functions, which note no change. So they expire a minute after `scanned_at`, the last scan that used no
-- floors, though brokers renew them before that. They also expire when the clock steps back, since new rows could then
-- get times below the floor.
create or replace function _are_fresh(at bigint, scanned_at bigint, now bigint) returns boolean language sql immutable
    return at <= now and scanned_at between now - 60000 and now;

-- Returns floors that are all zero.
create or replace function _no_floors(of_queue bigint, now bigint, serial bigint default 0) returns floors
language sql immutable
    return row(of_queue, serial, now, 0, _all_lanes(), '{0}', null, null)::floors;

-- Returns how much room a key's floor leaves below its line, where a lease that is resumed late rejoins.
create or replace function _room_below_line() returns integer language sql immutable return 32;

-- Returns floors that no longer ignore the transactions which have ended. They go back to the pins of those that may have
-- added rows. A publish notes no change, so for a topic's inbox any may have.
create or replace function _lowered(f floors, is_inbox boolean) returns floors language plpgsql as $$
declare
    late record;
begin
    select array_agg(p) filter (where not has_ended) open, min(ticket) filter (where may_have_added) ticket,
        min(at) filter (where may_have_added) as at
    into late from unnest(f.ignored) p, pg_visible_in_snapshot(xid, pg_current_snapshot()) has_ended,
        coalesce(has_ended and (is_inbox or _may_have_changed(xid, f.queue_id))) may_have_added;
    f.ignored := late.open;
    if late.ticket is not null then
        f.at := least(f.at, late.at);
        f.tickets := array(select least(ticket, late.ticket) from unnest(f.tickets) ticket);
        f.lines := (
            select jsonb_object_agg(key, least(value::bigint, late.ticket - _room_below_line())) from jsonb_each(f.lines));
    end if;
    return f;
end $$;

-- Returns the floors that are stored under an id. If there are no usable ones, they are all zero, and the serial is 0, or
-- -1 if they have expired.
create or replace function _stored_floors(wanted bigint, now bigint, is_inbox boolean) returns floors language plpgsql as $$
declare
    f floors;
begin
    select * into f from floors where queue_id = wanted order by scanned_at desc, serial desc limit 1;
    if not found or not _are_fresh(f.at, f.scanned_at, now) then
        return _no_floors(wanted, now, -found::integer);
    end if;
    return case when f.ignored is null then f else _lowered(f, is_inbox) end;
end $$;

create or replace function _floors(wanted bigint, now bigint) returns floors language sql
    return _stored_floors(wanted, now, is_inbox => false);

-- Returns the floors of a topic's inbox. They are stored like those of a queue that has only the default lane, under
-- the complement of the topic's id.
create or replace function _inbox_floors(topic_id bigint) returns floors language sql
    return _stored_floors(~topic_id, _now(), is_inbox => true);

create or replace function _inbox_floor(f floors) returns bigint language sql immutable
    return coalesce(f.tickets[2], 0);

-- Returns the place from which a key's line can be scanned, given the `lines` of its queue's floors.
create or replace function _line_floor(lines jsonb, of_key text) returns bigint language sql immutable
    return coalesce((lines -> of_key)::bigint, -9223372036854775807);

create or replace function _line_floors(q queues, now bigint) returns jsonb language sql
    return (_floors(q.id, now)).lines;

-- Returns how many entries of keys' lines this transaction has read.
create or replace function _line_effort() returns bigint language sql as $$
    select pg_stat_get_xact_tuples_returned('messages_in_line'::regclass)
        + pg_stat_get_xact_tuples_returned('messages_held'::regclass)
$$;

-- Returns how many entries of finished jobs a key's line may have before it gets a floor.
create or replace function _tolerated_in_line() returns integer language sql immutable return 20;

-- Returns the same measure as `_effort` does, for topics' inboxes.
create or replace function _inbox_effort() returns bigint language sql as $$
    select pg_stat_get_xact_tuples_returned('inbox_pkey'::regclass) + 25 * pg_stat_get_xact_blocks_fetched('inbox_pkey'::regclass)
$$;

-- Returns a measure of this transaction's index scanning, in entries and pages read. Callers raise the floors when a
-- scan adds much to it. The body is a string, so that the indexes are found by name: `reindex concurrently` gives them
-- new OIDs.
create or replace function _effort() returns bigint language sql as $$
    select pg_stat_get_xact_tuples_returned('messages_ready'::regclass)
        + pg_stat_get_xact_tuples_returned('messages_by_time'::regclass)
        + pg_stat_get_xact_tuples_returned('messages_expiring'::regclass)
        + pg_stat_get_xact_tuples_returned('turns_by_time'::regclass)
        + 25 * (pg_stat_get_xact_blocks_fetched('messages_ready'::regclass)
            + pg_stat_get_xact_blocks_fetched('messages_expiring'::regclass)
            + pg_stat_get_xact_blocks_fetched('turns_by_time'::regclass)
            + pg_stat_get_xact_blocks_fetched('messages_by_time'::regclass))
$$;

-- Returns the first time, up to `until`, at which a lease ends, a message falls due or expires, or a key has a turn.
create or replace function _next_event(f floors, until bigint) returns bigint language plpgsql as $$
begin
    return least(
        (select at from messages where queue_id = f.queue_id and state = 'leased'
            and at between f.at and until order by at limit 1),
        (select at from messages where queue_id = f.queue_id and state = 'scheduled'
            and at between f.at and until order by at limit 1),
        (select expires_at from messages where queue_id = f.queue_id and state < 'dead'
            and state <> 'leased' and expires_at between f.at and until order by expires_at limit 1),
        (select at from turns where queue_id = f.queue_id and at between f.at and until
            order by at limit 1));
end $$;

-- Returns floors that are as high as `f` can go below a pinned ticket and time. At most 16 lanes get one: the default
-- lane, those `in_use`, and those that had one. Released messages keep their old tickets, so their lanes get none.
create or replace function _raised(f floors, in_use bigint[], pinned_ticket bigint, pinned_at bigint) returns floors
language plpgsql as $$
declare
    raised floors := f;
begin
    raised.at := greatest(f.at, least(pinned_at, _next_event(f, pinned_at)));
    select f.lanes[1] || array_agg(chosen.lane order by chosen.lane),
        f.tickets[1] || array_agg(greatest(chosen.old, least(pinned_ticket, (
            select m.ticket from messages m
            where m.queue_id = f.queue_id and m.lane = chosen.lane and m.ticket >= chosen.old
            order by m.ticket limit 1
        ), (
            select ticket from inbox where topic_id = ~f.queue_id and ticket >= chosen.old order by ticket limit 1
        ))) order by chosen.lane)
    into raised.lanes, raised.tickets
    from (
        select lane, coalesce(f.tickets[array_position(f.lanes, lane)], 0) old
        from (select distinct unnest(f.lanes[2:] || in_use || 0::bigint) lane) known
        where lane % 2 = 0
        order by lane = 0 desc, lane = any(in_use) desc, 2 desc limit 16
    ) chosen;
    return raised;
end $$;

-- Returns the `lines` of `f` with new floors for the `busy` keys.
create or replace function _raised_lines(f floors, busy text[], pinned_ticket bigint) returns jsonb language plpgsql as $$
begin
    return coalesce(f.lines, '{}') || (
        select coalesce(jsonb_object_agg(of_key, greatest(old, least(pinned_ticket, (
            select place from messages where queue_id = f.queue_id and key = of_key and place >= old and state <> 'held'
            order by place limit 1
        ), (
            select place from messages where queue_id = f.queue_id and key = of_key and place >= old and state = 'held'
            order by place limit 1
        )) - _room_below_line())), '{}')
        from (select distinct unnest(array_remove(busy, null)) of_key) given, _line_floor(f.lines, of_key) old);
end $$;

-- Stores floors in place of `old`, which they were raised from. If `old` is not a stored row, they replace all the
-- queue's rows. They get a new row, because under an old snapshot each update would slow every later read.
create or replace function _replace_floors(old floors, raised floors) returns void language plpgsql as $$
begin
    raised.serial := nextval('tickets');
    insert into floors select (raised).*;
    delete from floors where ctid = any(array(
        select ctid from floors where queue_id = old.queue_id and serial <> raised.serial
            and (scanned_at, serial) >= (case when old.serial > 0 then old.scanned_at else 0 end, old.serial)
            and scanned_at <= case when old.serial > 0 then old.scanned_at else _never() end
        for update skip locked));
end $$;

-- Raises floors as far as the pins and the waiting messages allow.
create or replace function _raise_floors(f floors, in_use bigint[], busy_keys text[] default null) returns void
language plpgsql as $$
declare
    pinned record;
    raised floors;
begin
    if not _is_read_committed() then
        return;
    end if;
    pinned := _lowest_pins(f.ignored);
    raised := _raised(f, in_use, pinned.ticket, pinned.at);
    raised.ignored := pinned.ignored;
    if busy_keys is not null then
        raised.lines := _raised_lines(f, busy_keys, pinned.ticket);
    end if;
    if raised is distinct from f then
        perform _replace_floors(f, raised);
    end if;
end $$;

-- Works a queue's floors out again from zero, and keeps those that still save anything.
create or replace function _renew_floors(old floors) returns void language plpgsql as $$
declare
    zero floors := _no_floors(old.queue_id, _now());
    pinned record := _lowest_pins(null);
    effort bigint := _effort() + _inbox_effort();
    renewed floors := _raised(zero, old.lanes[2:], pinned.ticket, pinned.at);
    line record;
    line_effort bigint;
    keys text[];
    places bigint[];
begin
    -- Only the holder of the queue's gate may raise a key's floor, since a resumed lease takes a place no lower than the
    -- floor that it has read. So each is capped at its present value, which is read after the pins.
    for line in select key, value::bigint place from jsonb_each((_lowered(old, is_inbox => false)).lines) loop
        line_effort := _line_effort();
        line.place := least(line.place, _line_floor(_raised_lines(zero, array[line.key], pinned.ticket), line.key));
        if _line_effort() - line_effort > _tolerated_in_line() then
            keys := array_append(keys, line.key);
            places := array_append(places, line.place);
        end if;
    end loop;
    renewed.lines := (select jsonb_object_agg(key, place) from unnest(keys, places) given(key, place));
    renewed.ignored := pinned.ignored;
    if keys is not null or _effort() + _inbox_effort() - effort > 1000 + 100 * cardinality(old.lanes) then
        perform _replace_floors(zero, renewed);
    else
        delete from floors where ctid = any(array(select ctid from floors where queue_id = old.queue_id for update skip locked));
    end if;
end $$;

-- Renews the floors that are halfway to expiring, and returns whether it has run out of time, a tenth of a second.
-- Beside a long transaction a scan without floors takes long, so brokers do this in the background.
create or replace function _call_renew_floors(lock_timeout_ms integer) returns boolean language plpgsql as $$
declare
    stop_at timestamptz := clock_timestamp() + '100 ms';
    f floors;
begin
    perform _set_lock_timeout(lock_timeout_ms);
    if not _try_lock('floors', 0) then
        return false;
    end if;
    for f in
        select * from (
            select distinct on (queue_id) * from floors where queue_id is not null
            order by queue_id desc, scanned_at desc, serial desc
        ) newest where scanned_at < _now() - 30000 order by scanned_at
    loop
        perform _renew_floors(f);
        if clock_timestamp() > stop_at then
            return true;
        end if;
    end loop;
    return false;
end $$;
