-- Pins, which keep floors (see `floors.sql`) from passing the rows of a transaction that has yet to commit.
--
-- Each writer first pins the present ticket and time, as shared advisory locks, and floors are not raised past a pin.
--
-- But one idle transaction would then hold back every floor. So floors *ignore* the transactions that have stalled, whose
-- rows nobody sees anyway, and record their pins. When such a transaction commits, only the queues that it has changed
-- go back to its pin. Its rows in `changes` say which those are, and `late_commits` does once maintenance has taken them.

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

-- Returns the lowest ticket and time that are pinned, or else the present ones, and all the transactions to ignore: those
-- that were ignored already, and those that have stalled since. A statement that starts afterwards sees every row that
-- there will ever be below the ticket and the time, except those of these transactions.
create or replace function _lowest_pins(inout ignored pin[], out ticket bigint, out at bigint) language plpgsql as $$
declare
    stalled_after constant integer := 250;
    -- Read these before the locks, so that a writer whose pin is missed gets a later ticket and time.
    last_ticket bigint := pg_sequence_last_value('tickets');
    now bigint := _now();
begin
    select least(last_ticket, min(p.ticket) filter (where not has_stalled)), least(now, min(p.at) filter (where not has_stalled)),
        ignored || array_agg(row(xid, least(p.ticket, last_ticket), p.at)::pin) filter (where has_stalled)
    into ticket, at, ignored
    from _pinning_transactions() p, coalesce(xid is not null and p.at <= now - stalled_after, false) has_stalled
    where not exists (select from unnest(ignored) old where old.xid = p.xid);
end $$;

-- Returns whether a transaction has ended, and may have changed a queue. If maintenance has taken its changes without
-- recording them in `late_commits`, the answer is true.
create or replace function _may_have_changed(writer xid8, of_queue bigint) returns boolean language plpgsql stable as $$
begin
    if not pg_visible_in_snapshot(writer, pg_current_snapshot()) then
        return false;
    elsif writer = pg_current_xact_id_if_assigned() then
        return true;
    end if;
    return coalesce(
        (select ids is null or of_queue = any(ids) from late_commits where xid = writer),
        exists (select from change_mark where is_the_only_row and pg_visible_in_snapshot(writer, snapshot))
            or exists (select from changes where xid = writer and id = of_queue));
end $$;

-- Returns whether none of the transactions that a queue's floors have ignored can have left rows below them.
create or replace function _can_still_ignore(ignored pin[], of_queue bigint) returns boolean language plpgsql stable as $$
begin
    return not exists (select from unnest(ignored) where _may_have_changed(xid, of_queue));
end $$;
