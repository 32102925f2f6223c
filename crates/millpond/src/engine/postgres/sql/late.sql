-- Settling after a lease has lapsed. Workers keep running while the brokers or the database are down, and this lets
-- them ack those jobs afterwards, so that the jobs do not run again.

-- Returns whether the gap since the brokers' last beat is an outage, in which workers could not be heard. Brokers beat
-- once a second, so a gap of over two seconds or a step of the clock is one.
create or replace function _is_silence(beat_at bigint, now bigint) returns boolean language sql immutable
    return coalesce(abs(now - beat_at) > 2000, true);

-- Records a broker's heartbeat in `pulse`. `ends_outage` is true when a server starts, since its workers may have kept
-- running while it was down, and false when any other broker starts. For later beats it is null, and the gap since the
-- last beat decides.
create or replace function _call_beat(lock_timeout_ms integer, ends_outage boolean) returns void language plpgsql as $$
declare
    now bigint := _now();
begin
    perform _set_lock_timeout(lock_timeout_ms);
    insert into pulse as old values (true, now, case when ends_outage is false then 0 else now end)
    on conflict (is_the_only_row) do update set at = now,
        resumed_at = case when coalesce(ends_outage, _is_silence(old.at, now)) then now else old.resumed_at end;
end $$;

-- Returns when the last outage ended. If a broker calls before the heartbeats have resumed, that is now. An
-- application's call does not end an outage, or with no broker running every call would seem to end one.
create or replace function _resumed_at(now bigint, is_broker boolean) returns bigint language plpgsql as $$
declare
    last pulse;
begin
    select * into last from pulse where is_the_only_row;
    return case when is_broker and _is_silence(last.at, now) then now
        when last.resumed_at <= now then last.resumed_at end;
end $$;

-- Returns how long a worker has to settle its message after an outage.
create or replace function _grace_for(lease_length bigint) returns bigint language sql immutable
    return least(2 * lease_length, 5000);

-- Returns until when a lapsing message is kept for its worker to settle, or null if its attempt did not run through the
-- outage that ended at `resumed_at`.
create or replace function _reports_by(m messages, resumed_at bigint) returns bigint language sql immutable
    return case when m.leased_at < resumed_at then resumed_at + _grace_for(m.lease_length) end;

-- Returns whether an attempt that began at `leased_at` has reached its `own` timeout, or else the queue's, by the time
-- `at`.
create or replace function _has_timed_out(q queues, at bigint, leased_at bigint, own bigint) returns boolean
language sql immutable
    return coalesce(at >= leased_at + _limit(own, q.timeout), false);

-- Takes the queue's gate, the lock for its keys and limits, if resuming one of these lapsed leases needs it. Receives
-- take the gate before they lock rows, so a late extension has to as well, or the two could deadlock. A broker then
-- runs `_catch_up`, since ending other lapsed leases may make room under a limit.
create or replace function _take_gate_to_resume(q queues, receipts text[], is_broker boolean) returns void
language plpgsql as $$
begin
    if exists (
        select from unnest(receipts) receipt, lateral (
            select from messages where identity = left(receipt, 32)::uuid and queue_id = q.id and state <> 'leased'
                and lapsed_token is not null and (key is not null or q.concurrency is not null) offset 0
        ) lapsed)
    then
        perform _take_gate(q);
        if is_broker then
            perform _catch_up(q, _floors(q.id, _now()), _now(), true, true);
        end if;
    end if;
end $$;

-- Leases locked messages again under their lapsed receipts. `resumed` has their new rows, and `refused` the rows of
-- those that a limit or the `timeout` now rules out.
create or replace function _resume_leases(q queues, now bigint, rows tid[], out resumed tid[], out refused tid[])
language plpgsql as $$
declare
    room bigint;
    m record;
begin
    resumed := '{}'::tid[];
    refused := '{}'::tid[];
    if q.concurrency is not null or exists (select from messages where ctid = any(rows) and key is not null) then
        perform _take_gate(q);
    end if;
    if q.concurrency is not null then
        select q.concurrency - count(*) into room from (
            select from messages where queue_id = q.id and state = 'leased' and at is not null limit q.concurrency
        ) leased;
    end if;
    for m in
        select given.row, key, place, ticket, leased_at, timeout
        from unnest(rows) with ordinality given(row, n) join messages on ctid = given.row order by given.n
    loop
        if m.key is not null and m.place is null then
            -- The lapse made the message dead, so it has left its key's line. It rejoins at the front.
            m.place := greatest(_line_floor(_line_floors(q, now), m.key), coalesce(least(
                (select min(place) from messages
                    where queue_id = q.id and key = m.key and place is not null and state <> 'held'),
                (select min(place) from messages
                    where queue_id = q.id and key = m.key and place is not null and state = 'held')) - 1, nextval('tickets')));
        end if;
        if room <= 0 or _has_timed_out(q, now, m.leased_at, m.timeout)
            or (m.key is not null and _waits_for_key(q, m.key, m.place))
        then
            refused := refused || m.row;
            continue;
        end if;
        perform _tell_bundles_of_revival(array[m.row]);
        perform _note_leaving(q.id, array[m.row]), _note_change(q.id, leased => 1);
        update messages set state = 'leased', lane = null, at = now, place = m.place, token = lapsed_token,
            lapsed_token = null, has_lapsed = false, story = _story_without_lapse(messages)
        where ctid = m.row returning ctid into m.row;
        resumed := resumed || m.row;
        -- Under a `key_rate` or a `key_share`, a key's ready messages keep others held, and this may have been one.
        if m.key is not null and coalesce(q.key_rate_limit, q.key_share) is not null then
            perform _recheck_keys(q, now, array[m.key]);
        end if;
        room := room - 1;
    end loop;
end $$;
