-- Floors, which say where a queue's index scans can start.
--
-- An index keeps the entries of finished messages until a vacuum, and keeps them all while an old snapshot is open. So
-- scans start at a floor, below which nothing waits and nothing ever will. A queue has one floor that is a time, and
-- one that is a ticket (a sequence number) for each lane (a priority).
--
-- A transaction that commits late could add a row below a floor. To prevent that, each writer first pins the present
-- ticket and time, as shared advisory locks, and no floor is raised past a pin.

-- The key of a pin's advisory lock is its ticket or its time, plus one of these two bases.
create or replace function _ticket_pins() returns bigint language sql immutable return 109::bigint << 56;
create or replace function _time_pins() returns bigint language sql immutable return 110::bigint << 56;

-- Pins the present ticket and time, once in a transaction, and returns the time. Call it, or `_begin`, before taking a
-- ticket or writing a time. It is one expression, so that it is inlined.
create or replace function _pin() returns bigint language sql
    return case when current_setting('millpond.is_pinned', true) = 'on' or num_nonnulls(
        pg_advisory_xact_lock_shared(_ticket_pins() + _last_ticket()),
        pg_advisory_xact_lock_shared(_time_pins() + _now()),
        set_config('millpond.is_pinned', 'on', true)) > 0 then _now() end;

-- Calls `_mark_clock`, so that a later step back of the clock is noticed, and then `_pin`. A call that begins no lease
-- or wait needs only `_pin`. The condition is always true, and only puts the two steps in order.
create or replace function _begin() returns bigint language sql
    return case when num_nulls(_mark_clock()) >= 0 then _pin() end;

-- Returns the keys of this database's shared advisory locks, which include all pins.
create or replace function _current_pins() returns setof bigint language sql as $$
    select classid::bigint << 32 | objid::bigint from pg_locks
    where locktype = 'advisory' and objsubid = 1 and mode = 'ShareLock'
        and database = (select oid from pg_database where datname = current_database())
$$;

-- Returns the lowest ticket and time that are pinned, or else the present ones. A statement that starts afterwards sees
-- every row that there will ever be below them.
create or replace function _pins(out ticket bigint, out at bigint) language plpgsql as $$
begin
    -- Read these before the locks, so that a writer whose pin is missed gets a later ticket and time.
    ticket := pg_sequence_last_value('tickets');
    at := _now();
    select least(ticket, min(pin - _ticket_pins()) filter (where pin < _time_pins())),
        least(at, min(pin - _time_pins()) filter (where pin >= _time_pins()))
    into ticket, at from _current_pins() pin where pin >= _ticket_pins();
end $$;

-- Returns the `lanes` of a queue without floors: one entry below every lane, so that one scan covers them all.
create or replace function _all_lanes() returns bigint[] language sql immutable return '{-4294967296}'::bigint[];

-- Returns whether stored floors can be used. They expire a minute after `scanned_at`, the last scan that used no
-- floors. They also expire when the clock steps back, since new rows could then get times below the floor.
create or replace function _are_fresh(at bigint, scanned_at bigint, now bigint) returns boolean language sql immutable
    return at <= now and scanned_at between now - 60000 and now;

-- Returns a queue's floors. If it has no usable ones, they are all zero, and the serial is 0, or -1 if they have
-- expired.
create or replace function _floors(wanted bigint, now bigint) returns floors language plpgsql as $$
declare
    f floors;
begin
    select * into f from floors where queue_id = wanted order by serial desc limit 1;
    if not found or not _are_fresh(f.at, f.scanned_at, now) then
        return row(wanted, -found::integer, now, 0, _all_lanes(), '{0}')::floors;
    end if;
    return f;
end $$;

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

-- Raises a queue's floors as far as the pins and the waiting messages allow. At most 16 lanes get one: the default
-- lane, those `in_use`, and those that had one. Released messages keep their old tickets, so their lanes get none.
create or replace function _raise_floors(f floors, in_use bigint[]) returns void language plpgsql as $$
declare
    pinned record;
    raised floors := f;
begin
    if not _is_read_committed() then
        return;
    end if;
    pinned := _pins();
    raised.at := greatest(f.at, least(pinned.at, _next_event(f, pinned.at)));
    select f.lanes[1] || array_agg(chosen.lane order by chosen.lane),
        f.tickets[1] || array_agg(greatest(chosen.old, least(pinned.ticket, (
            select m.ticket from messages m
            where m.queue_id = f.queue_id and m.lane = chosen.lane and m.ticket >= chosen.old
            order by m.ticket limit 1
        ))) order by chosen.lane)
    into raised.lanes, raised.tickets
    from (
        select lane, coalesce(f.tickets[array_position(f.lanes, lane)], 0) old
        from (select distinct unnest(f.lanes[2:] || in_use || 0::bigint) lane) known
        where lane % 2 = 0
        order by lane = 0 desc, lane = any(in_use) desc, 2 desc limit 16
    ) chosen;
    if raised is not distinct from f then
        return;
    end if;
    -- Insert a new row, because under an old snapshot each update would slow every later read.
    raised.serial := nextval('tickets');
    insert into floors select (raised).*;
    delete from floors where ctid = any(array(
        select ctid from floors where queue_id = f.queue_id and serial >= f.serial and serial < raised.serial
        for update skip locked));
end $$;
