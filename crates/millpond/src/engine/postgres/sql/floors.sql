-- Floors, which say where a queue's index scans can start.
--
-- An index keeps the entries of finished messages until a vacuum, and keeps them all while an old snapshot is open. So
-- scans start at a floor, below which nothing waits and nothing ever will. A queue has one floor that is a time, and
-- one that is a ticket (a sequence number) for each lane (a priority). The lines of its busy keys get one too.
--
-- A transaction that commits late could add a row below a floor. To prevent that, each writer first pins the present
-- ticket and time, as shared advisory locks, and floors are not raised past a pin.
--
-- But one idle transaction would then hold back every floor. So a second row of floors *ignores* the transactions that
-- have stalled, and counts only while all of those are open, since nobody sees their rows until then. When one ends,
-- the row before counts again.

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

-- Returns the transactions that have pins, with the ticket and the time that each has pinned. `xid` is null for this
-- transaction, for one that has written nothing, and for the very latest.
create or replace function _pinning_transactions() returns table (xid xid8, ticket bigint, at bigint)
language plpgsql as $$
begin
    return query
    select (select open from pg_snapshot_xip(pg_current_snapshot()) open where open::xid = any(own_xids)),
        pinned_ticket, pinned_at
    from (
        select array_agg(transactionid) filter (where locktype = 'transactionid' and mode = 'ExclusiveLock') own_xids,
            min(pin - _ticket_pins()) filter (where pin >= _ticket_pins() and pin < _time_pins()) pinned_ticket,
            min(pin - _time_pins()) filter (where pin between _time_pins() and _time_pins() + _never()) pinned_at
        from pg_locks, lateral (
            select case when locktype = 'advisory' and objsubid = 1 and mode = 'ShareLock'
                and database = (select oid from pg_database where datname = current_database())
            then classid::bigint << 32 | objid::bigint end pin) keyed
        group by virtualtransaction
    ) holders where coalesce(pinned_ticket, pinned_at) is not null;
end $$;

-- Returns the lowest ticket and time that are pinned, or else the present ones. A statement that starts afterwards sees
-- every row that there will ever be below them, except those of the transactions `ignored`.
--
-- `stalled` has the transactions to ignore next. They are at least half as old as the oldest, so that the floors which
-- ignore a transaction of an hour do not end with one of a second.
create or replace function _lowest_pins(ignored xid8[], out ticket bigint, out at bigint, out stalled xid8[])
language plpgsql as $$
declare
    stalled_after constant integer := 250;
    -- Read these before the locks, so that a writer whose pin is missed gets a later ticket and time.
    last_ticket bigint := pg_sequence_last_value('tickets');
    now bigint := _now();
begin
    select least(last_ticket, min(pins.ticket)), least(now, min(pins.at)),
        array_agg(xid) filter (where xid is not null and now - pins.at >= greatest(stalled_after, (now - oldest) / 2))
    into ticket, at, stalled from (
        select *, min(t.at) over () oldest from _pinning_transactions() t where (xid = any(ignored)) is not true
    ) pins;
end $$;

-- Returns whether all these transactions are still open, as far as the caller's snapshot shows.
create or replace function _are_open(xids xid8[]) returns boolean language plpgsql stable as $$
begin
    return not exists (select from unnest(xids) xid where pg_visible_in_snapshot(xid, pg_current_snapshot()));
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
    select * into f from floors where queue_id = wanted and (ignored is null or _are_open(ignored))
    order by serial desc limit 1;
    if not found or not _are_fresh(f.at, f.scanned_at, now) then
        return row(wanted, -found::integer, now, 0, _all_lanes(), '{0}', null, null)::floors;
    end if;
    return f;
end $$;

-- Returns the floors of a topic's inbox. They are stored like those of a queue that has only the default lane, under
-- the complement of the topic's id.
create or replace function _inbox_floors(topic_id bigint) returns floors language sql
    return _floors(~topic_id, _now());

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

-- Returns the `lines` of `f` with new floors for the `busy` keys. Each leaves some room below its line, where a lease that
-- is resumed late rejoins.
create or replace function _raised_lines(f floors, busy text[], pinned_ticket bigint) returns jsonb language plpgsql as $$
begin
    return coalesce(f.lines, '{}') || (
        select coalesce(jsonb_object_agg(of_key, greatest(old, least(pinned_ticket, (
            select place from messages where queue_id = f.queue_id and key = of_key and place >= old and state <> 'held'
            order by place limit 1
        ), (
            select place from messages where queue_id = f.queue_id and key = of_key and place >= old and state = 'held'
            order by place limit 1
        )) - 32)), '{}')
        from (select distinct unnest(array_remove(busy, null)) of_key) given, _line_floor(f.lines, of_key) old);
end $$;

-- Raises floors as far as the pins and the waiting messages allow, and then adds rows that ignore stalled transactions.
create or replace function _raise_floors(f floors, in_use bigint[], busy_keys text[] default null) returns void
language plpgsql as $$
declare
    pinned record;
    raised floors;
begin
    while _is_read_committed() loop
        pinned := _lowest_pins(f.ignored);
        raised := _raised(f, in_use, pinned.ticket, pinned.at);
        if busy_keys is not null then
            raised.lines := _raised_lines(f, busy_keys, pinned.ticket);
        end if;
        if raised is distinct from f then
            -- Insert a new row, because under an old snapshot each update would slow every later read.
            raised.serial := nextval('tickets');
            insert into floors select (raised).*;
            delete from floors where ctid = any(array(
                select ctid from floors where queue_id = f.queue_id and serial >= f.serial and serial < raised.serial
                for update skip locked));
        end if;
        exit when pinned.stalled is null;
        -- The next serial number keeps this row from being deleted, since it has to outlast the one that ignores more.
        f := raised;
        f.serial := raised.serial + 1;
        f.ignored := raised.ignored || pinned.stalled;
    end loop;
end $$;
